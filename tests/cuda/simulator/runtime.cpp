// The calls of the CUDA runtime that torch makes, on the simulated device. Kernel launches do nothing: kernels.py
// computes each operator. The `simulator_` functions at the end are for it and for the tests.
#include <cuda_runtime_api.h>
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <sstream>

#include "device.h"

namespace {

constexpr size_t kMemory = 80ul << 30;

thread_local int current_device = 0;
thread_local bool rehearsing = false;  // torch's own kernel is running only for its checks of the arguments
bool driver_started = false, driver_lost = false;
std::set<int> opened_devices;

// The machine's numbers for the GPUs that this process may use. Like the driver, it reads the variable once.
const std::vector<int>& visible_gpus() {
  static const auto* gpus = [] {
    auto* found = new std::vector<int>;
    const int installed = atoi(getenv("SIMULATOR_GPUS"));
    const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream list(chosen ? chosen : "");
    for (std::string item; getline(list, item, ',') && stoi(item) < installed;) found->push_back(stoi(item));
    for (int gpu = 0; !chosen && gpu < installed; ++gpu) found->push_back(gpu);
    return found;
  }();
  return *gpus;
}

const int fork_handlers = pthread_atfork([] { Device::get().mutex.lock(); }, [] { Device::get().mutex.unlock(); }, [] {
  new (&Device::get().mutex) std::mutex;
  driver_lost = driver_started && !visible_gpus().empty();
});

// Runs one call of the API with the device locked. As with a real driver, every call fails after a fork.
template <class Body>
cudaError_t call(const char* name, Body body) {
  std::lock_guard lock(Device::get().mutex);
  driver_started = true;
  visible_gpus();
  if (driver_lost) {
    record_fault(std::string(name) + " was called in a forked process");
    return cudaErrorInitializationError;
  }
  body(Device::get());
  return cudaSuccess;
}

#define SIMULATE(...) return call(__func__, [&]([[maybe_unused]] Device& device) { __VA_ARGS__; })

Moment& moment_of(cudaEvent_t event) { return *reinterpret_cast<Moment*>(event); }

cudaError_t query(const char* name, const Moment* event, Stream stream) {
  bool finished = false;
  auto error = call(name, [&](Device& device) { finished = device.has_finished(event ? *event : device.now(stream)); });
  return error != cudaSuccess ? error : finished ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t launch() {
  if (!rehearsing) record_fault("a real kernel was launched, and did nothing, near " + current_operation);
  return cudaSuccess;
}

void describe_gpu(cudaDeviceProp& gpu, int index) {
  gpu = {};
  snprintf(gpu.name, sizeof gpu.name, "NVIDIA A100 (simulated)");
  gpu.uuid.bytes[0] = gpu.pciBusID = 1 + visible_gpus().at(index);
  gpu.major = 8;
  gpu.totalGlobalMem = kMemory;
  gpu.multiProcessorCount = 108;
  gpu.warpSize = 32;
  gpu.maxThreadsPerBlock = gpu.maxThreadsDim[0] = gpu.maxThreadsDim[1] = 1024;
  gpu.maxThreadsDim[2] = 64;
  gpu.maxThreadsPerMultiProcessor = 2048;
  gpu.maxGridSize[0] = 2147483647;
  gpu.maxGridSize[1] = gpu.maxGridSize[2] = 65535;
  gpu.sharedMemPerBlock = gpu.sharedMemPerBlockOptin = gpu.sharedMemPerMultiprocessor = 48 << 10;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 64 << 10;
}

}  // namespace

extern "C" {

// The driver.
int cuInit(unsigned) { return 0; }
int cuCtxGetCurrent(void** context) { return *context = &opened_devices, 0; }
int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* active) {
  SIMULATE(*flags = 0, *active = opened_devices.count(index));
}

// Devices.
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { SIMULATE(*version = CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { SIMULATE(*version = CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { SIMULATE(*count = visible_gpus().size()); }
cudaError_t cudaGetDevice(int* index) { SIMULATE(*index = current_device); }
cudaError_t cudaSetDevice(int index) { SIMULATE(opened_devices.insert(current_device = index)); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int index) { SIMULATE(describe_gpu(*gpu, index)); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { SIMULATE(*value = 0); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { SIMULATE(*can = 0); }
cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int index) { SIMULATE(snprintf(id, size, "0:%x:0.0", index)); }
cudaError_t cudaDeviceSynchronize() { SIMULATE(device.wait_for(device.everything())); }

// Memory.
cudaError_t cudaMemGetInfo(size_t* available, size_t* total) { SIMULATE(*available = *total = kMemory); }
cudaError_t cudaMalloc(void** address, size_t size) {
  SIMULATE(opened_devices.insert(current_device), *address = device.allocate(size, Memory::device));
}
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  SIMULATE(*address = device.allocate(size, Memory::pinned));
}
cudaError_t cudaFree(void* address) { SIMULATE(device.release(address)); }
cudaError_t cudaFreeHost(void* address) { SIMULATE(device.release(address)); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  const cudaMemoryType types[] = {cudaMemoryTypeUnregistered, cudaMemoryTypeHost, cudaMemoryTypeDevice};
  *found = {};
  found->device = current_device;
  found->devicePointer = found->hostPointer = const_cast<void*>(address);
  SIMULATE(found->type = types[static_cast<int>(device.kind_of(address))]);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  SIMULATE(if (size && !rehearsing) device.copy(to, from, size, stream, "a copy near " + current_operation));
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
  if (rehearsing) return cudaSuccess;
  memset(address, value, size);
  SIMULATE(device.access({static_cast<char*>(address), size}, true, stream, "a memset near " + current_operation));
}

// Streams. A stream is just a unique address.
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { SIMULATE(*least = 0, *most = -5); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  SIMULATE(*stream = static_cast<cudaStream_t>(aligned_alloc(64, 64)));
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { SIMULATE(*priority = 0); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { SIMULATE(device.wait_for(device.now(stream))); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(__func__, nullptr, stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  SIMULATE(device.now(stream).absorb(moment_of(event)));
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  SIMULATE(*status = cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { SIMULATE(); }

// Events. An event is the Moment at which it was last recorded.
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  SIMULATE(*event = reinterpret_cast<cudaEvent_t>(new Moment));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { SIMULATE(delete &moment_of(event)); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  SIMULATE(device.issue(stream), moment_of(event) = device.now(stream));
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { SIMULATE(device.wait_for(moment_of(event))); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return query(__func__, &moment_of(event), nullptr); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { SIMULATE(*milliseconds = 1); }

// Kernel launches, in the forms that nvcc emits.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return launch(); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return launch(); }
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t) { return launch(); }
cudaError_t __cudaGetKernel(void** kernel, const void* function) { SIMULATE(*kernel = const_cast<void*>(function)); }
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) { return 0; }
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) { return cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

void simulator_begin(const char* operation) { current_operation = operation; }
void simulator_rehearse(int on) { rehearsing = on; }
int simulator_access(const char* start, size_t size, int writes, Stream stream) {
  SIMULATE(device.access({start, size}, writes, stream, current_operation));
}
int simulator_hang(Stream stream) { SIMULATE(device.hang(stream)); }
long simulator_races() { return Device::get().races; }
long simulator_waits() { return Device::get().waits; }
long simulator_pinned_bytes() { return Device::get().pinned_bytes; }
long simulator_opened_devices() { return opened_devices.size(); }

}  // extern "C"
