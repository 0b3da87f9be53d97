#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

namespace duskfuse {

struct Options {
  // "fp32", "fp16" or "int8". On TensorRT, "fp16" and "int8" require release 10 or later.
  std::string precision = "fp32";
  // Selects the TensorRT execution provider if ONNX Runtime has it.
  bool use_tensorrt = true;
  // The frame size in pixels for which TensorRT optimizes. Larger frames are not supported.
  int width = 640;
  int height = 512;
  // The directory of cached engines. If it is empty, TensorRT builds an engine at every start.
  std::filesystem::path engine_cache;
};

// The location of all three frame buffers. GPU work that writes them must have completed.
enum class Memory { host, gpu };

// The buffer sizes in bytes for a bundle with a rig built in. They are 0 for any other bundle.
struct FrameBytes {
  std::size_t ir = 0;
  std::size_t visible = 0;
  std::size_t fused = 0;
};

// Runs a bundle's graph with ONNX Runtime. Frame rows must be contiguous, without padding.
// Errors are thrown as subclasses of std::exception.
class Fuser {
 public:
  // Loads the bundle in `bundle_directory`. Throws if a file does not match its checksum, or if
  // the graph fails the accuracy check on this machine.
  explicit Fuser(const std::filesystem::path& bundle_directory, const Options& options = {});
  ~Fuser();

  // Fuses registered frames of `width` x `height` pixels into `fused`. `ir` has one byte per
  // pixel; `bgr` and `fused` have three. Throws if the bundle has a rig built in, or if `width` or
  // `height` is outside 16 to 8192.
  void fuse(const std::uint8_t* ir, const std::uint8_t* bgr, std::uint8_t* fused, int width,
            int height, Memory memory = Memory::host);

  // Aligns and fuses the cameras' frames, in the sizes and formats that `export --rig` stored in
  // the bundle. Throws if the bundle has no rig built in.
  void fuse(const void* ir, const std::uint8_t* visible, std::uint8_t* fused,
            Memory memory = Memory::host);

  // Copies `lut`, which maps each of the 65,536 raw counts to a white-hot gray level. A bundle
  // exported with `--raw` requires this call before `fuse`. For any other bundle, it throws.
  void set_levels(const std::uint8_t* lut);

  // Returns the buffer sizes that a bundle with a rig built in requires.
  FrameBytes frame_bytes() const;

  // Returns whether the session uses the TensorRT execution provider.
  bool on_tensorrt() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace duskfuse
