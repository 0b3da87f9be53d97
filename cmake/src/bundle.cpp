#include "bundle.hpp"

#include <openssl/sha.h>

#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace duskfuse {
namespace {

constexpr int kBundleFormatVersion = 1;

Bytes read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file)
    throw std::runtime_error("Cannot read " + path.string() + ". Specify a complete bundle.");
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string compute_sha256(const Bytes& data) {
  unsigned char digest[SHA256_DIGEST_LENGTH];
  SHA256(data.data(), data.size(), digest);
  std::string hex_digest;
  for (const int byte : digest)
    for (const int digit : {byte / 16, byte % 16}) hex_digest += "0123456789abcdef"[digit];
  return hex_digest;
}

void check_integrity(bool is_valid, const std::filesystem::path& path) {
  if (!is_valid) throw std::runtime_error(path.string() + " is damaged. Copy the bundle again.");
}

}  // namespace

Bundle::Bundle(const std::filesystem::path& directory) : directory_(directory) {
  const auto manifest_path = directory / "manifest.json";
  const auto manifest =
      nlohmann::json::parse(read_file(manifest_path), nullptr, /*allow_exceptions=*/false);
  check_integrity(manifest.is_object(), manifest_path);
  if (manifest.at("format") > kBundleFormatVersion)
    throw std::runtime_error(directory.string() + " has bundle format " +
                             manifest.at("format").dump() + "; this release supports up to " +
                             std::to_string(kBundleFormatVersion) + ". Upgrade duskfuse.");
  const std::string task = manifest.value("task", "fusion");
  has_rig = task == "rig";
  if (!has_rig && task != "fusion")
    throw std::runtime_error(directory.string() + " is for " + task + ". Specify a fusion model.");
  manifest.at("sha256").get_to(checksums_);
}

const std::string& Bundle::get_checksum(const std::string& filename) const {
  if (!checksums_.count(filename))
    throw std::runtime_error(directory_.string() + " has no " + filename +
                             ". Use another precision.");
  return checksums_.at(filename);
}

Bytes Bundle::read_verified_file(const std::string& filename) const {
  const std::string& expected_checksum = get_checksum(filename);
  Bytes data = read_file(directory_ / filename);
  check_integrity(compute_sha256(data) == expected_checksum, directory_ / filename);
  return data;
}

// A safetensors file contains a 64-bit header size, a JSON header and the tensor data.
ReferenceSamples Bundle::load_references() const {
  const auto path = directory_ / "references.safetensors";
  const Bytes file = read_verified_file(path.filename().string());
  std::uint64_t header_size = 0;
  check_integrity(file.size() > sizeof header_size, path);
  std::memcpy(&header_size, file.data(), sizeof header_size);
  check_integrity(header_size < file.size() - sizeof header_size, path);
  const auto header_begin = file.begin() + sizeof header_size;
  const auto data_begin = header_begin + header_size;
  const std::size_t data_size = file.end() - data_begin;
  const auto header = nlohmann::json::parse(header_begin, data_begin);

  ReferenceSamples references;
  for (const auto& [key, entry] : header.items()) {
    // Tensor keys have the form "sample name/tensor name".
    const auto separator_index = key.rfind('/');
    if (separator_index == std::string::npos) continue;
    Shape shape = entry.at("shape");
    const std::size_t offset = entry.at("data_offsets").at(0);
    std::size_t byte_count = 1;
    for (const auto dimension : shape) {
      // The bound uses division, so that `byte_count` cannot overflow.
      check_integrity(
          dimension > 0 && static_cast<std::size_t>(dimension) <= data_size / byte_count, path);
      byte_count *= dimension;
    }
    check_integrity(offset <= data_size - byte_count, path);
    // Images stored as HW or HWC become NHWC.
    if (shape.size() == 2) shape.push_back(1);
    if (shape.size() == 3) shape.insert(shape.begin(), 1);
    const auto sample_name = key.substr(0, separator_index);
    const auto tensor_name = key.substr(separator_index + 1);
    const auto tensor_begin = data_begin + offset;
    references[sample_name][tensor_name] = {shape, Bytes(tensor_begin, tensor_begin + byte_count)};
  }
  check_integrity(!references.empty(), path);
  for (const auto& [name, sample] : references)
    check_integrity(
        sample.count("ir") && sample.count("fused") && sample.at("fused").shape.size() == 4, path);
  return references;
}

}  // namespace duskfuse
