// Bundle loading. This is the C++ counterpart of runtime/inference/bundle.py.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace duskfuse {

using Bytes = std::vector<std::uint8_t>;
using Shape = std::vector<std::int64_t>;

// A uint8 tensor with the shape that the graph expects, which is NHWC for images.
struct Tensor {
  Shape shape;
  Bytes bytes;
};

// A graph's inputs and its expected output, "fused", by tensor name.
using ReferenceSample = std::map<std::string, Tensor>;
// Reference samples by sample name.
using ReferenceSamples = std::map<std::string, ReferenceSample>;

class Bundle {
 public:
  // Reads the manifest in `directory`. Throws if it is missing or damaged, if its format is newer
  // than this release, or if its task is neither "fusion" nor "rig".
  explicit Bundle(const std::filesystem::path& directory);

  // Returns the contents of `filename`. Throws if they do not match the manifest's checksum.
  Bytes read_verified_file(const std::string& filename) const;

  // Returns the samples in references.safetensors. Throws if the file is damaged.
  ReferenceSamples load_references() const;

  // Returns the SHA-256 of `filename` in hexadecimal. Throws if the manifest does not list it.
  const std::string& get_checksum(const std::string& filename) const;

  bool has_rig = false;

 private:
  std::filesystem::path directory_;
  std::map<std::string, std::string> checksums_;
};

}  // namespace duskfuse
