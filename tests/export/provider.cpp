// Runs duskfuse::Fuser on a fake of ONNX Runtime's TensorRT execution provider. The fake prints the
// options that it receives as key=value lines, and computes on the CPU, treating device pointers
// as host pointers.
//
// Usage: provider BUNDLE [tensorrt]. The provider is available only with the second argument.
#include <dlfcn.h>
#include <onnxruntime_c_api.h>

#include <cstring>
#include <duskfuse/fuser.hpp>
#include <iostream>
#include <vector>

static const OrtApi* real_api;
static OrtApi fake_api;
static bool is_provider_available = false;

// This definition interposes the library's entry point, and returns a patched function table.
extern "C" const OrtApiBase* ORT_API_CALL OrtGetApiBase() noexcept {
  static OrtApiBase api_base =
      *reinterpret_cast<decltype(&OrtGetApiBase)>(dlsym(RTLD_NEXT, "OrtGetApiBase"))();
  if (real_api) return &api_base;
  real_api = api_base.GetApi(ORT_API_VERSION);
  std::memcpy(&fake_api, real_api, sizeof fake_api);
  fake_api.GetAvailableProviders = [](char*** names, int* count) noexcept -> OrtStatus* {
    static char provider_name[] = "TensorrtExecutionProvider";
    static char* provider_names[] = {provider_name};
    *names = provider_names;
    *count = is_provider_available ? 1 : 0;
    return nullptr;
  };
  fake_api.ReleaseAvailableProviders = [](char**, int) noexcept -> OrtStatus* { return nullptr; };
  fake_api.CreateTensorRTProviderOptions = [](auto** options) noexcept -> OrtStatus* {
    // Any non-null pointer suffices, because the fake never reads it.
    *options = reinterpret_cast<OrtTensorRTProviderOptionsV2*>(&fake_api);
    return nullptr;
  };
  fake_api.ReleaseTensorRTProviderOptions = [](OrtTensorRTProviderOptionsV2*) noexcept {};
  fake_api.UpdateTensorRTProviderOptions = [](auto*, auto* keys, auto* values,
                                              size_t count) noexcept -> OrtStatus* {
    for (size_t index = 0; index < count; ++index)
      std::cout << keys[index] << '=' << values[index] << '\n';
    return nullptr;
  };
  fake_api.SessionOptionsAppendExecutionProvider_TensorRT_V2 =
      [](auto*, auto*) noexcept -> OrtStatus* { return nullptr; };
  fake_api.CreateMemoryInfo = [](const char* name, auto, int, auto, auto** memory_info) noexcept {
    std::cout << "memory=" << name << '\n';
    return real_api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, memory_info);
  };
  api_base.GetApi = [](uint32_t) noexcept -> const OrtApi* { return &fake_api; };
  return &api_base;
}

int main(int argc, char** argv) try {
  constexpr int kWidth = 200;
  constexpr int kHeight = 150;
  is_provider_available = argc > 2;
  duskfuse::Fuser fuser(argv[1], {"fp16", true, kWidth, kHeight, "engines"});
  std::vector<std::uint8_t> ir(kWidth * kHeight, 200);
  std::vector<std::uint8_t> bgr(3 * ir.size(), 90);
  std::vector<std::uint8_t> fused(bgr.size());
  fuser.fuse(ir.data(), bgr.data(), fused.data(), kWidth, kHeight, duskfuse::Memory::gpu);
  std::cout << "fused=" << int(fused[0]) << '\n';
} catch (const std::exception& error) {
  std::cout << "error=" << error.what() << '\n';
}
