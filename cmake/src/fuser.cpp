#include "duskfuse/fuser.hpp"

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "bundle.hpp"

namespace duskfuse {
namespace {

// These constants mirror runtime/core/image_ops.py and runtime/inference/accuracy_check.py.
constexpr int kMinDimensionPx = 16;
constexpr int kMaxDimensionPx = 8192;
constexpr int kBlockSizePx = 8;
// CMakeLists.txt defines these macros from runtime/core/constants.py.
constexpr double kMinPsnrDb = MIN_PSNR_DB;
constexpr double kMaxBlockError = MAX_BLOCK_ERROR;

// A named uint8 tensor that does not own its data.
struct TensorView {
  std::string name;
  Shape shape;
  const void* data;
  Memory memory = Memory::host;
};

Ort::Value to_ort_value(const TensorView& view) {
  const auto memory_info = view.memory == Memory::gpu
                               ? Ort::MemoryInfo("Cuda", OrtDeviceAllocator, 0, OrtMemTypeDefault)
                               : Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto& shape = view.shape;
  const auto element_count =
      std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
  auto* data = static_cast<std::uint8_t*>(const_cast<void*>(view.data));
  return Ort::Value::CreateTensor(memory_info, data, element_count, shape.data(), shape.size());
}

void run_session(Ort::Session& session, const std::vector<TensorView>& inputs,
                 const TensorView& output) {
  std::vector<const char*> input_names;
  std::vector<Ort::Value> input_values;
  for (const auto& input : inputs) {
    input_names.push_back(input.name.c_str());
    input_values.push_back(to_ort_value(input));
  }
  const char* output_name = output.name.c_str();
  Ort::Value output_value = to_ort_value(output);
  session.Run(Ort::RunOptions{}, input_names.data(), input_values.data(), input_names.size(),
              &output_name, &output_value, 1);
}

// Returns the output of `session` for the inputs of `sample`.
Bytes run_sample(Ort::Session& session, const ReferenceSample& sample) {
  std::vector<TensorView> inputs;
  for (const auto& [name, tensor] : sample)
    if (name != "fused") inputs.push_back({name, tensor.shape, tensor.bytes.data()});
  Bytes fused(sample.at("fused").bytes.size());
  run_session(session, inputs, {"fused", sample.at("fused").shape, fused.data()});
  return fused;
}

// Returns whether `actual` meets kMinPsnrDb and, in every block, kMaxBlockError.
bool passes_accuracy_check(const Bytes& actual, const Tensor& expected) {
  const auto compute_error = [&](std::size_t index) {
    return std::abs(actual[index] - expected.bytes[index]);
  };
  const std::size_t height = expected.shape[1];
  const std::size_t width = expected.shape[2];
  const std::size_t channel_count = expected.shape[3];
  double squared_error_sum = 0;
  for (std::size_t index = 0; index < actual.size(); ++index)
    squared_error_sum += std::pow(compute_error(index), 2);
  for (std::size_t top = 0; top + kBlockSizePx <= height; ++top) {
    for (std::size_t left = 0; left + kBlockSizePx <= width; ++left) {
      int block_error_sum = 0;
      for (auto y = top; y < top + kBlockSizePx; ++y)
        for (auto x = channel_count * left; x < channel_count * (left + kBlockSizePx); ++x)
          block_error_sum += compute_error(channel_count * y * width + x);
      if (block_error_sum > kMaxBlockError * channel_count * kBlockSizePx * kBlockSizePx)
        return false;
    }
  }
  const double max_mse = 255 * 255 / std::pow(10, kMinPsnrDb / 10);
  return squared_error_sum / actual.size() <= max_mse;
}

// Returns `sample` with each tensor repeated to fill `width` x `height` pixels.
ReferenceSample tile_sample(const ReferenceSample& sample, std::int64_t width,
                            std::int64_t height) {
  ReferenceSample tiled_sample;
  for (const auto& [name, tile] : sample) {
    const auto channel_count = tile.shape.at(3);
    const auto tile_height = tile.shape[1];
    const auto tile_row_bytes = tile.shape[2] * channel_count;
    auto& [shape, bytes] = tiled_sample[name];
    shape = {1, height, width, channel_count};
    for (std::int64_t y = 0; y < height; ++y)
      for (std::int64_t x = 0; x < width * channel_count; ++x)
        bytes.push_back(tile.bytes[y % tile_height * tile_row_bytes + x % tile_row_bytes]);
  }
  return tiled_sample;
}

std::string format_size(int width, int height) {
  return std::to_string(width) + "x" + std::to_string(height);
}

// Returns the input shapes in the syntax of the trt_profile_*_shapes provider options.
std::string format_profile_shapes(std::int64_t width, std::int64_t height) {
  const std::string dimensions = ":1x" + std::to_string(height) + "x" + std::to_string(width);
  return "ir" + dimensions + "x1,bgr" + dimensions + "x3";
}

// Neither trt_fp16_enable nor trt_int8_enable is set. Either disables strong typing, after which
// TensorRT computes the graph's FP32 variances in FP16, where they overflow.
void append_tensorrt_provider(Ort::SessionOptions& session_options, const Options& options,
                              const Bundle& bundle, const ReferenceSamples& references) {
  std::map<std::string, std::string> settings;
  if (!bundle.has_rig) {
    // The optimization profile must also cover the reference samples.
    std::int64_t max_width = options.width;
    std::int64_t max_height = options.height;
    for (const auto& [name, sample] : references) {
      max_height = std::max(max_height, sample.at("fused").shape[1]);
      max_width = std::max(max_width, sample.at("fused").shape[2]);
    }
    settings["trt_profile_min_shapes"] = format_profile_shapes(kMinDimensionPx, kMinDimensionPx);
    settings["trt_profile_opt_shapes"] = format_profile_shapes(options.width, options.height);
    settings["trt_profile_max_shapes"] = format_profile_shapes(max_width, max_height);
  }
  if (!options.engine_cache.empty()) {
    // ONNX Runtime keys an engine by the graph's structure and not by its weights, so each graph
    // has its own cache directory.
    const auto& checksum = bundle.get_checksum(options.precision + ".onnx");
    const auto cache_directory =
        options.engine_cache / (checksum + "-" + format_size(options.width, options.height));
    std::filesystem::create_directories(cache_directory);
    settings["trt_engine_cache_enable"] = "1";
    settings["trt_engine_cache_path"] = cache_directory.string();
  }
  std::vector<const char*> keys;
  std::vector<const char*> values;
  for (const auto& [key, value] : settings) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  const OrtApi& api = Ort::GetApi();
  OrtTensorRTProviderOptionsV2* provider_options = nullptr;
  Ort::ThrowOnError(api.CreateTensorRTProviderOptions(&provider_options));
  const std::shared_ptr<OrtTensorRTProviderOptionsV2> provider_options_owner(
      provider_options, api.ReleaseTensorRTProviderOptions);
  Ort::ThrowOnError(
      api.UpdateTensorRTProviderOptions(provider_options, keys.data(), values.data(), keys.size()));
  session_options.AppendExecutionProvider_TensorRT_V2(*provider_options);
}

}  // namespace

struct Fuser::State {
  Ort::Env env{ORT_LOGGING_LEVEL_ERROR, "duskfuse"};
  Ort::Session session{nullptr};
  bool on_tensorrt = false;
  // A rig bundle's reference sample, which provides the tensor shapes. It is otherwise empty.
  ReferenceSample rig_sample;
  Bytes lut;

  void check_memory_supported(Memory memory) const {
    if (memory == Memory::gpu && !on_tensorrt)
      throw std::invalid_argument(
          "memory is Memory::gpu, but the ONNX Runtime session runs on the CPU.");
  }

  std::string get_visible_input_name() const { return rig_sample.count("nv12") ? "nv12" : "bgr"; }
};

Fuser::Fuser(const std::filesystem::path& bundle_directory, const Options& options)
    : state_(std::make_unique<State>()) {
  const Bundle bundle(bundle_directory);
  auto references = bundle.load_references();
  const auto open_session = [&](const std::string& precision,
                                Ort::SessionOptions& session_options) {
    const Bytes graph = bundle.read_verified_file(precision + ".onnx");
    session_options.AddConfigEntry("session.force_spinning_stop", "1");
    session_options.AddConfigEntry("session.disable_quant_qdq", "1");
    return Ort::Session(state_->env, graph.data(), graph.size(), session_options);
  };
  state_->env.DisableTelemetryEvents();
  const auto providers = Ort::GetAvailableProviders();
  state_->on_tensorrt =
      options.use_tensorrt &&
      std::count(providers.begin(), providers.end(), "TensorrtExecutionProvider");
  Ort::SessionOptions session_options;
  if (on_tensorrt()) append_tensorrt_provider(session_options, options, bundle, references);
  state_->session = open_session(options.precision, session_options);

  if (bundle.has_rig) {
    state_->rig_sample = references.begin()->second;
  } else if (on_tensorrt()) {
    // A sum over pixels may overflow only at the full frame size, so samples of that size are
    // added. The FP32 graph computes their expected output on the CPU.
    Ort::SessionOptions cpu_session_options;
    auto fp32_session = open_session("fp32", cpu_session_options);
    for (const std::string name : {"night", "white"}) {
      auto sample = tile_sample(references.at(name), options.width, options.height);
      sample.at("fused").bytes = run_sample(fp32_session, sample);
      references[name + ", at full size"] = std::move(sample);
    }
  }
  for (const auto& [name, sample] : references)
    if (!passes_accuracy_check(run_sample(state_->session, sample), sample.at("fused")))
      throw std::runtime_error("The " + options.precision + " graph fails the accuracy check on '" +
                               name + "'. Use a higher precision.");
}

Fuser::~Fuser() = default;

bool Fuser::on_tensorrt() const { return state_->on_tensorrt; }

FrameBytes Fuser::frame_bytes() const {
  const auto& rig_sample = state_->rig_sample;
  if (rig_sample.empty()) return {};
  return {rig_sample.at("ir").bytes.size(),
          rig_sample.at(state_->get_visible_input_name()).bytes.size(),
          rig_sample.at("fused").bytes.size()};
}

void Fuser::set_levels(const std::uint8_t* lut) {
  if (!state_->rig_sample.count("levels"))
    throw std::invalid_argument(
        "set_levels requires 16-bit thermal input, but this bundle takes 8-bit input. Export it "
        "with --rig and --raw.");
  state_->lut.assign(lut, lut + state_->rig_sample.at("levels").bytes.size());
}

void Fuser::fuse(const std::uint8_t* ir, const std::uint8_t* bgr, std::uint8_t* fused, int width,
                 int height, Memory memory) {
  if (!state_->rig_sample.empty())
    throw std::invalid_argument(
        "This bundle has a rig built in, which fixes the frame sizes. Call fuse without width and "
        "height.");
  if (std::min(width, height) < kMinDimensionPx || std::max(width, height) > kMaxDimensionPx)
    throw std::invalid_argument("width and height must be 16 to 8192 pixels; got " +
                                format_size(width, height) + ".");
  state_->check_memory_supported(memory);
  const Shape gray_shape = {1, height, width, 1};
  const Shape bgr_shape = {1, height, width, 3};
  run_session(state_->session, {{"ir", gray_shape, ir, memory}, {"bgr", bgr_shape, bgr, memory}},
              {"fused", bgr_shape, fused, memory});
}

void Fuser::fuse(const void* ir, const std::uint8_t* visible, std::uint8_t* fused, Memory memory) {
  const auto& rig_sample = state_->rig_sample;
  if (rig_sample.empty())
    throw std::invalid_argument(
        "This bundle has no rig built in. Call fuse with width and height.");
  state_->check_memory_supported(memory);
  const auto make_view = [&](const std::string& name, const void* data, Memory data_memory) {
    return TensorView{name, rig_sample.at(name).shape, data, data_memory};
  };
  std::vector<TensorView> inputs = {make_view("ir", ir, memory),
                                    make_view(state_->get_visible_input_name(), visible, memory)};
  if (rig_sample.count("levels")) {
    if (state_->lut.empty())
      throw std::invalid_argument("This bundle takes raw thermal input. Call set_levels first.");
    inputs.push_back(make_view("levels", state_->lut.data(), Memory::host));
  }
  run_session(state_->session, inputs, make_view("fused", fused, memory));
}

}  // namespace duskfuse
