"""The detector formats: their identification, preprocessing and decoding."""

import json

import onnx.parser
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

from duskfuse import InputError
from duskfuse.runtime.inference.bundle import BUILTIN_BUNDLES_DIRECTORY
from duskfuse.runtime.inference.detection.detector import Detector
from duskfuse.runtime.inference.detection.model import DetectorModel
from tests.fake_detectors import (
    TARGET_BOX,
    render_red_cell,
    render_scene,
    write_convolutional_detector,
    write_detector,
)

TWO_CLASSES = {"class_id": 1, "class_count": 2, "names": "{0: 'deer', 1: 'wild boar'}"}
RF_DETR_METADATA = json.dumps({"num_classes": 2, "class_id_to_name": {0: "deer", 1: "wild boar"}})


def assert_detects_target(detector, expected_name):
    (detection,) = detector(render_scene())
    assert detection.name == expected_name
    assert detection.box == pytest.approx(TARGET_BOX, abs=4)
    assert detection.confidence > 0.8
    assert not detector(render_scene(None))


def rename_tensor(path, name):
    """Give one intermediate tensor of the model at `path` the new `name`."""
    model = onnx.load(path)
    (old_name,) = model.graph.node[0].output
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [name if item == old_name else item for item in names]
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("detector_format", "options", "expected_name"),
    [
        ("yolox", {"class_id": 2}, "car"),
        ("yolox in pixels", {"class_id": 2}, "car"),
        ("v5", {"class_id": 2}, "car"),
        ("v6", {"class_id": 2}, "car"),
        ("v8", {"class_id": 2}, "car"),
        ("v8", TWO_CLASSES, "wild boar"),
        ("v8 p2", {"class_id": 2}, "car"),
        ("v8 p6", {"class_id": 2}, "car"),
        ("end to end", {"class_id": 16}, "dog"),
        ("ultralytics rt-detr", {"class_id": 16, "author": "Ultralytics"}, "dog"),
        ("ultralytics rt-detr", TWO_CLASSES | {"author": "Ultralytics"}, "wild boar"),
        ("ultralytics 8.3 rt-detr", TWO_CLASSES | {"author": "Ultralytics"}, "wild boar"),
        ("ultralytics 8.3 rt-detr", {"class_id": 16, "description": "rtdetr-l model"}, "dog"),
        ("official rt-detr", {"class_id": 16}, "dog"),
        ("rt-detr", {"class_id": 11}, "stop sign"),
        ("detr", {"class_id": 13, "class_count": 91, "with_mask": True}, "stop sign"),
        ("detr", TWO_CLASSES, "wild boar"),
        ("deformable-detr", {"class_id": 13, "class_count": 91}, "stop sign"),
        ("rf-detr", {"class_id": 90, "class_count": 91}, "toothbrush"),
        (
            "rf-detr",
            {"class_id": 1, "class_count": 3, "rfdetr_inference": RF_DETR_METADATA},
            "wild boar",
        ),
    ],
)
def test_decodes_box_and_class_name(tmp_path, detector_format, options, expected_name):
    detector = Detector(write_detector(tmp_path / "detector.onnx", detector_format, **options))
    assert_detects_target(detector, expected_name)


@pytest.mark.parametrize(
    ("detector_format", "tensor_name"),
    [
        ("rt-detr", "model.enc_score_head.bias"),
        ("deformable-detr", "model.decoder.ref_point_head.layers.0.bias"),
        ("deformable-detr", "model.encoder.layers.0.self_attn.sampling_offsets.bias"),
        ("deformable-detr", "model.backbone.dinov3.query_pos_head"),
    ],
)
def test_tensor_names_identify_fine_tuned_detr(tmp_path, detector_format, tensor_name):
    path = write_detector(tmp_path / "detector.onnx", detector_format, **TWO_CLASSES)
    rename_tensor(path, tensor_name)
    assert_detects_target(Detector(path), "wild boar")


@pytest.mark.parametrize(
    ("detector_format", "format_name"),
    [
        ("rt-detr", "RT-DETR"),
        ("deformable-detr", "deformable-detr"),
        ("ultralytics rt-detr", "rt-detr"),
    ],
)
def test_ambiguous_model_requires_format_option(tmp_path, detector_format, format_name):
    path = write_detector(tmp_path / "detector.onnx", detector_format, **TWO_CLASSES)
    with pytest.raises(InputError, match=f"--detect-format.* its outputs: .*{format_name.lower()}"):
        Detector(path)
    assert_detects_target(Detector(path, format_name=format_name), "wild boar")


def test_format_option_overrides_tensor_names(tmp_path):
    path = write_detector(tmp_path / "detector.onnx", "deformable-detr", **TWO_CLASSES)
    rename_tensor(path, "enc_score_head")
    assert_detects_target(Detector(path, format_name="deformable-detr"), "wild boar")


@pytest.mark.parametrize(
    ("format_name", "message"),
    [
        ("yolo", "is 'yolo'; expected one of yolox, yolov5, .*rf-detr"),
        ("yolox", "1x84x1260, which does not fit the format 'yolox'.* its outputs: ultralytics\\."),
    ],
)
def test_invalid_format_option_lists_names(tmp_path, format_name, message):
    with pytest.raises(InputError, match=message):
        Detector(write_detector(tmp_path / "detector.onnx"), format_name=format_name)


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_runs_fp16_export(tmp_path, keep_io_types):
    # Ultralytics uses this converter for `half=True`. It leaves the nodes unsorted.
    path = write_convolutional_detector(tmp_path / "detector.onnx")
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=keep_io_types), path)
    (detection,) = Detector(path)(render_red_cell((320, 192), 64, 32))
    assert detection.box == pytest.approx((64, 32, 96, 64))
    model = DetectorModel(path)
    assert model.get_graph("fp16") == model.get_graph("fp32")


def test_dynamic_input_size_is_multiple_of_p6_stride(tmp_path):
    path = write_convolutional_detector(tmp_path / "detector.onnx", (2, 3), (8, 16, 32, 64))
    detector = Detector(path)
    # A stride of 32 would give an input of 352x192, in which no cell covers the red pixels.
    (detection,) = detector(render_red_cell((350, 175), 292, 0, 58))
    assert detection.box == pytest.approx((292, 0, 350, 58), abs=1)
    assert detector.max_input_size == (640, 640)


def test_detect_batch_scales_boxes_to_each_image(tmp_path):
    detector = Detector(write_detector(tmp_path / "detector.onnx"))
    images = render_scene(), render_scene()[::2, ::2], render_scene()[..., 0]
    (full_size,), (half_size,), gray_detections = detector.detect_batch(images, time=3)
    assert full_size.box == pytest.approx(TARGET_BOX, abs=4)
    assert half_size.box == pytest.approx([value / 2 for value in TARGET_BOX], abs=2)
    assert (half_size.time, gray_detections, detector.max_input_size) == (3, [], (320, 192))


def test_names_option_may_omit_unused_classes_that_metadata_identifies(tmp_path):
    path = tmp_path / "detector.onnx"
    write_detector(path, "rf-detr", 1, 3, rfdetr_inference=RF_DETR_METADATA)
    assert_detects_target(Detector(path, "elk,hog"), "hog")
    write_detector(path, "rf-detr", 1, 3)
    with pytest.raises(InputError, match=r"3 classes, and 2 names.*RF-DETR.*\(a,b,\)"):
        Detector(path, "elk,hog")
    assert_detects_target(Detector(path, "elk,hog,"), "hog")
    assert_detects_target(Detector(path, ",elk,hog"), "elk")


def test_requires_names_option_and_never_executes_metadata(tmp_path):
    marker_path = tmp_path / "executed"
    metadata_code = f"[open({str(marker_path)!r}, 'w')]"
    model_path = write_detector(
        tmp_path / "detector.onnx", class_id=1, class_count=2, names=metadata_code
    )
    with pytest.raises(InputError, match="2 classes, and 0 names"):
        Detector(model_path)
    assert not marker_path.exists()
    names_path = tmp_path / "Classes.TXT"
    names_path.write_bytes("\ufeffdeer\r\nélan \r\n\r\n".encode())
    for names in (str(names_path), "deer, élan"):
        assert Detector(model_path, names)(render_scene())[0].name == "élan"


def test_unsupported_model_error_names_file_and_cause(tmp_path):
    classifier_text = """<ir_version: 8, opset_import: ["": 17]>
    m (float[1,3,64,64] x) => (float[1,3,1,1] y) { y = GlobalAveragePool(x) }"""
    onnx.save(onnx.parser.parse_model(classifier_text), tmp_path / "classifier.onnx")
    (tmp_path / "text.onnx").write_text("hello")
    for path, cause in [
        (tmp_path / "classifier.onnx", "outputs 1x3x1x1"),
        (write_detector(tmp_path / "pose.onnx", task="pose"), "not a supported detector"),
        (BUILTIN_BUNDLES_DIRECTORY / "live/fp32.onnx", r"has the inputs ir \(1x\?x\?x1\)"),
        (tmp_path / "text.onnx", "not valid ONNX"),
        (tmp_path / "missing.onnx", "Cannot read"),
    ]:
        with pytest.raises(InputError, match=f"{path.name}.*{cause}|{cause}.*{path.name}"):
            Detector(path)
