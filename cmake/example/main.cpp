// Fuses two files of raw frames, such as FFmpeg's gray and bgr24, to standard output.
// A bundle with a rig built in ignores WIDTH and HEIGHT. If it was exported with --raw, it also
// requires LEVELS, a file with the 65,536-byte LUT from raw counts to gray levels.
#include <duskfuse/fuser.hpp>
#include <fstream>
#include <iostream>
#include <vector>

using Bytes = std::vector<std::uint8_t>;

// Fills `buffer` from `file`. Returns false if the file ends first.
bool read_buffer(std::istream& file, Bytes& buffer) {
  return bool(file.read(reinterpret_cast<char*>(buffer.data()), buffer.size()));
}

int main(int argc, char** argv) try {
  if (argc < 7)
    throw std::runtime_error("usage: fuse_raw BUNDLE PRECISION WIDTH HEIGHT IR VISIBLE [LEVELS]");
  const int width = std::stoi(argv[3]);
  const int height = std::stoi(argv[4]);
  duskfuse::Options options;
  options.precision = argv[2];
  options.engine_cache = "engines";
  options.width = width;
  options.height = height;
  duskfuse::Fuser fuser(argv[1], options);
  if (argc > 7) {
    Bytes lut(65536);
    std::ifstream lut_file(argv[7], std::ios::binary);
    if (read_buffer(lut_file, lut)) fuser.set_levels(lut.data());
  }

  std::ifstream ir_file(argv[5], std::ios::binary);
  std::ifstream visible_file(argv[6], std::ios::binary);
  if (!ir_file || !visible_file)
    throw std::runtime_error("Cannot open IR or VISIBLE. Check both paths.");
  duskfuse::FrameBytes frame_bytes = fuser.frame_bytes();
  const bool has_rig = frame_bytes.ir != 0;
  if (!has_rig) {
    const std::size_t pixel_count = 1ul * width * height;
    frame_bytes = {pixel_count, 3 * pixel_count, 3 * pixel_count};
  }
  Bytes ir(frame_bytes.ir);
  Bytes visible(frame_bytes.visible);
  Bytes fused(frame_bytes.fused);
  while (read_buffer(ir_file, ir) && read_buffer(visible_file, visible)) {
    if (has_rig)
      fuser.fuse(ir.data(), visible.data(), fused.data());
    else
      fuser.fuse(ir.data(), visible.data(), fused.data(), width, height);
    std::cout.write(reinterpret_cast<char*>(fused.data()), fused.size());
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
