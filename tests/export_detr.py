"""Exports facebook/detr-resnet-50 to ONNX, for `.ci/test-dependencies`."""

import json
import re
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from transformers import DetrForObjectDetection

MODEL_ID = "facebook/detr-resnet-50"
# The checkpoint's backbone uses timm's key names, but timm requires torchvision, which the test
# environment lacks. These patterns map the keys to those of the ResNet in transformers.
KEY_REPLACEMENTS = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    r"layer(\d)\.(\d)\.": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers.{match[2]}.",
    r"\.conv(\d)": lambda match: f".layer.{int(match[1]) - 1}.convolution",
    r"\.bn(\d)": lambda match: f".layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def convert_weight_key(key):
    for pattern, replacement in KEY_REPLACEMENTS.items():
        key = re.sub(pattern, replacement, key)
    return key


def load_detr():
    config = json.loads(Path(hf_hub_download(MODEL_ID, "config.json")).read_text())
    backbone_config = {"model_type": "resnet", "out_features": ["stage4"]}
    config |= {"use_timm_backbone": False, "backbone": None, "backbone_config": backbone_config}
    weights = safetensors.torch.load_file(hf_hub_download(MODEL_ID, "model.safetensors"))
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(config))
        weights = {convert_weight_key(key): value for key, value in weights.items()}
        safetensors.torch.save_file(weights, Path(directory, "model.safetensors"), {"format": "pt"})
        model, loading_info = DetrForObjectDetection.from_pretrained(
            directory, output_loading_info=True, attn_implementation="eager"
        )
    assert not loading_info["missing_keys"], loading_info
    return model.eval()


class DetrExportWrapper(torch.nn.Module):
    """Returns the logits and boxes of DETR as a tuple of tensors."""

    def __init__(self):
        super().__init__()
        self.detr = load_detr()

    def forward(self, pixel_values):
        outputs = self.detr(pixel_values)
        return outputs.logits, outputs.pred_boxes


if __name__ == "__main__":
    torch.onnx.export(
        DetrExportWrapper().eval(),
        (torch.zeros(1, 3, 480, 640),),
        sys.argv[1],
        dynamo=False,
        opset_version=17,
        input_names=["pixel_values"],
        output_names=["logits", "pred_boxes"],
        dynamic_axes={"pixel_values": {2: "height", 3: "width"}},
    )
