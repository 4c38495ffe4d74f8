// Fills the empty CUDA slot of torch's CPU build. Tensors are on `cuda:N` to torch, and their
// memory is the host's: each operator runs its CPU kernel, with its tensors relabelled meanwhile.
// Operators run at once. What may finish late is handed to streams.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/Resize.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <bit>
#include <deque>
#include <map>
#include <set>

using namespace c10;
using at::Tensor;

// native.py reads these.
extern "C" {
struct {
  int64_t ticks;     // Operators on the default stream, which is its clock.
  int64_t launches;  // Kernels and copies.
  int64_t products;  // The launches that are a model's compute.
  int64_t uploaded, downloaded, pinned;  // In bytes.
} counters;
int64_t capacity = std::atoll(std::getenv("SIMULATED_GPU_BYTES"));

// A list of visible devices ends at its first entry that names none.
int device_count() {
  const int present = std::atoi(std::getenv("SIMULATED_GPUS"));
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return present;
  std::istringstream entries(visible);
  int count = 0, index;
  while (entries >> index && index >= 0 && index < present) ++count, entries.ignore();
  return count;
}
}

namespace {

thread_local DeviceIndex current_device = 0;
thread_local StreamId current_stream = 0;
thread_local bool in_cpu_kernel = false;

// Calls into streams.py, which reports an exception through `fail`.
void (*start_copy)(void* target, const void* source, int64_t bytes);
void (*host_waits)();
void (*catch_up)();
thread_local std::string failure;

void check_failure() { TORCH_CHECK(failure.empty(), std::exchange(failure, "")); }

// ---- Memory

constexpr int kPinned = -1, kMostDevices = 64;

struct Block {
  DataPtr memory;
  int64_t id, bytes, charged;
  int device;
  StreamId stream = current_stream;
};

std::mutex& guard = *new std::mutex;  // Never destroyed, as tensors outlive static objects.
auto& blocks = *new std::map<const char*, Block*>;
int64_t allocated[kMostDevices], peak[kMostDevices];

int64_t& account_of(int device) { return device == kPinned ? counters.pinned : allocated[device]; }

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::lock_guard lock(guard);
  blocks.erase(static_cast<const char*>(block->memory.get()));
  account_of(block->device) -= block->charged;
}

// Charged as torch's allocators round: to 512 bytes, or if it is pinned, to a power of two.
DataPtr track(DataPtr memory, int64_t bytes, int device) {
  const Device label = device == kPinned || in_cpu_kernel ? Device(kCPU) : Device(kCUDA, device);
  if (bytes == 0) return DataPtr(nullptr, label);
  const int64_t charged = device == kPinned ? std::bit_ceil(uint64_t(bytes)) : (bytes + 511) & ~511;
  std::lock_guard lock(guard);
  TORCH_CHECK_WITH(OutOfMemoryError, device == kPinned || allocated[device] + charged <= capacity,
                   "CUDA out of memory. Tried to allocate ", charged, " bytes. GPU ", device,
                   " has a total capacity of ", capacity, " bytes, of which ",
                   capacity - allocated[device], " are free.");
  static int64_t last_id;
  void* data = memory.get();
  auto* block = new Block{std::move(memory), ++last_id, bytes, charged, device};
  blocks[static_cast<const char*>(data)] = block;
  account_of(device) += charged;
  if (device != kPinned) peak[device] = std::max(peak[device], allocated[device]);
  return DataPtr(data, block, release, label);
}

Block* find_block(const void* address) {
  const char* byte = static_cast<const char*>(address);
  std::lock_guard lock(guard);
  auto after = blocks.upper_bound(byte);
  if (after == blocks.begin()) return nullptr;
  auto [start, block] = *std::prev(after);
  return byte < start + block->bytes ? block : nullptr;
}

// All bits set is a NaN in every floating-point type.
void poison(void* data, size_t bytes) { std::memset(data, 0xff, bytes); }

struct TrackingAllocator final : Allocator {
  int device = kPinned;

  DataPtr allocate(size_t bytes) override {
    DataPtr memory = track(GetDefaultCPUAllocator()->allocate(bytes), bytes, device);
    poison(memory.get(), bytes);
    return memory;
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} pinned_allocator, device_allocators[kMostDevices];

// ---- What the default stream has touched, for other streams to be checked against

struct Use {
  int64_t tick, block;
  const char *begin, *end;
  bool writes;
};

constexpr size_t kUsesRemembered = 4096;
auto& uses = *new std::deque<Use>;

void note_use(const void* data, int64_t bytes, bool writes) {
  const Block* block = current_stream == 0 && bytes > 0 ? find_block(data) : nullptr;
  if (!block) return;
  std::lock_guard lock(guard);
  const char* begin = static_cast<const char*>(data);
  uses.push_back({++counters.ticks, block->id, begin, begin + bytes, writes});
  if (uses.size() > kUsesRemembered) uses.pop_front();
}

void note_use(const Tensor& tensor, bool writes) {
  if (tensor.layout() != kStrided || !tensor.numel()) return;
  int64_t extent = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    extent += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  const int64_t end = (tensor.storage_offset() + extent) * tensor.element_size();
  TORCH_CHECK(end <= int64_t(tensor.storage().nbytes()),
              "CUDA error: an illegal memory access was encountered (in freed memory)");
  note_use(tensor.const_data_ptr(), extent * tensor.element_size(), writes);
}

// ---- Operators

struct DeviceField : TensorImpl {
  static auto pointer() { return &DeviceField::device_opt_; }
};

void relabel(const Storage& storage, Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

void relabel(const Tensor& tensor, Device device) {
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->_change_backend_component_keys(device);
  impl->*DeviceField::pointer() = device;
  if (impl->has_storage()) relabel(impl->unsafe_storage(), device);
}

// Says whether the tensor's memory is new.
bool adopt(const Tensor& tensor, Device device) {
  relabel(tensor, device);
  if (!tensor.has_storage()) return false;
  StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  DataPtr& memory = storage->_mutable_data_ptr_no_checks();
  storage->set_allocator(&device_allocators[device.index()]);
  if (find_block(memory.get())) return false;
  memory = track(std::move(memory), storage->nbytes(), device.index());
  return true;
}

template <class Action>
void for_each_tensor(const IValue& value, Action action) {
  if (value.isTensor() && value.toTensor().defined()) action(value.toTensor());
  if (!value.isList()) return;
  for (const IValue& item : value.toListRef()) for_each_tensor(item, action);
}

// Those on the device pass for CPU tensors while this lives.
struct OnHost {
  std::vector<std::pair<Tensor, Device>> tensors;

  explicit OnHost(const std::vector<Tensor>& chosen) {
    for (const Tensor& tensor : chosen) tensors.emplace_back(tensor, tensor.device());
    for (const Tensor& tensor : chosen) relabel(tensor, kCPU);
    in_cpu_kernel = true;  // It may resize an output.
  }
  ~OnHost() {
    in_cpu_kernel = false;
    for (auto& [tensor, device] : tensors) relabel(tensor, device);
  }
};

// CPU kernels draw from the CPU's generator, which is given the device's state meanwhile.
at::CPUGeneratorImpl* device_generator;

struct DeviceRandomness {
  DeviceRandomness() { swap(); }
  ~DeviceRandomness() { swap(); }
  static void swap() {
    auto* host = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl();
    const auto state = host->get_state();
    host->set_state(*device_generator->get_state());
    device_generator->set_state(*state);
  }
};

using Names = std::set<std::string_view>;
// The host needs a value, or a shape that depends on values.
const Names kWaiting = {"aten::_local_scalar_dense", "aten::equal",   "aten::nonzero",
                        "aten::masked_select",       "aten::_unique", "aten::_unique2",
                        "aten::unique_dim",          "aten::bincount"};
const Names kProducts = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"};
const Names kAllocating = {"aten::empty", "aten::empty_strided"};
const Names kIndexing = {"aten::index", "aten::_index_put_impl_"};
const Names kOnlyMetadata = {"aten::set_", "aten::resize_", "aten::is_set_to"};

bool is_view(const FunctionSchema& schema) {
  const AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias && !alias->isWrite()) || kOnlyMetadata.count(schema.name());
}

void wait_on_host() { host_waits(), check_failure(); }

void begin_launch() {
  ++counters.launches;
  if (current_stream != 0) catch_up(), check_failure();
}

void run_operator(const OperatorHandle& op, torch::jit::Stack* stack) {
  const FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const bool allocates = kAllocating.count(name), computes = !allocates && !is_view(schema);
  std::optional<Device> device;
  std::vector<Tensor> operands;
  bool waits = kWaiting.count(name);
  IValue* value = &*stack->end() - schema.arguments().size();
  for (const Argument& argument : schema.arguments()) {
    if (value->isDevice()) {
      if (value->toDevice().has_index()) device = value->toDevice();
      *value = Device(kCPU);
    }
    if (value->isStorage()) {  // For `set_`, whose result is relabelled with it.
      relabel(value->toStorage(), kCPU);
    }
    for_each_tensor(*value++, [&](const Tensor& tensor) {
      const bool is_index = kIndexing.count(name) && argument.name() == "indices";
      waits |= is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool);
      if (tensor.is_cpu() && (tensor.dim() == 0 || is_index)) return;
      TORCH_CHECK(tensor.is_cuda() && tensor.device() == device.value_or(tensor.device()),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device.value_or(Device(kCUDA, current_device)), " and ", tensor.device(),
                  "! (when checking argument ", argument.name(), " of ", name, ")");
      device = tensor.device();
      operands.push_back(tensor);
      if (computes) note_use(tensor, argument.alias_info() && argument.alias_info()->isWrite());
    });
  }
  device = device.value_or(Device(kCUDA, current_device));
  TORCH_CHECK(device->index() < device_count(), "CUDA error: invalid device ordinal");
  if (computes) begin_launch();
  if (waits) wait_on_host();
  counters.products += kProducts.count(name);
  {
    std::optional<DeviceRandomness> randomness;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace();
    OnHost relabelled(operands);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  for (value = &*stack->end() - schema.returns().size(); value != &*stack->end(); ++value) {
    for_each_tensor(*value, [&](const Tensor& tensor) {
      if (!adopt(tensor, *device)) return;
      if (allocates) poison(tensor.storage().mutable_data(), tensor.storage().nbytes());
      // Even an allocation, as kernels that are still queued may have had this memory.
      note_use(tensor.storage().data(), tensor.storage().nbytes(), true);
    });
  }
}

bool is_pinned_memory(const void* address) {
  const Block* block = find_block(address);
  return block && block->device == kPinned;
}

void run_copy(const OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor target = stack->end()[-3].toTensor(), source = stack->end()[-2].toTensor();
  const bool non_blocking = stack->back().toBool(), crosses = target.is_cpu() || source.is_cpu();
  if (crosses && target.numel()) {
    (target.is_cpu() ? counters.downloaded : counters.uploaded) += target.nbytes();
    const bool pinned = is_pinned_memory((target.is_cpu() ? target : source).const_data_ptr());
    const bool is_memcpy = target.is_contiguous() && source.is_contiguous() &&
                           target.dtype() == source.dtype() && target.numel() == source.numel();
    if (non_blocking && pinned && is_memcpy) {
      ++counters.launches;
      start_copy(target.mutable_data_ptr(), source.const_data_ptr(), target.nbytes());
      check_failure();
      stack->resize(stack->size() - 2);
      if (target.is_cuda()) note_use(target, true);
      return;
    }
    // The driver stages an upload from pageable memory, but must finish a download into it.
    if (!non_blocking || (target.is_cpu() && !pinned)) wait_on_host();
  }
  begin_launch();
  std::vector<Tensor> operands;
  for (const Tensor& tensor : {target, source}) {
    if (tensor.is_cuda()) operands.push_back(tensor), note_use(tensor, tensor.is_same(target));
  }
  OnHost relabelled(operands);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// ---- The device, as torch's C++ sees it

struct DeviceGuardImpl final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    return setDevice(device), before;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, device, current_stream);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream exchangeStream(Stream stream) const override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_stream, stream.id()));
  }
  // Autograd orders operators with these, and operators have always finished.
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream&) const override { wait_on_host(); }
  void synchronizeDevice(DeviceIndex) const override { wait_on_host(); }
} device_guard;

}  // namespace

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasCUDA() const override { return device_count() > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  bool isPinnedPtr(const void* data) const override { return is_pinned_memory(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" {

void install(decltype(start_copy) on_copy, void (*on_wait)(), void (*on_side_stream)(),
             at::CPUGeneratorImpl* generator) {
  start_copy = on_copy, host_waits = on_wait, catch_up = on_side_stream;
  device_generator = generator;
  for (int device = 0; device < kMostDevices; ++device) device_allocators[device].device = device;
  impl::registerDeviceGuard(kCUDA, &device_guard);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, 0);
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    const auto op = Dispatcher::singleton().findOp(name);
    if (!name.name.starts_with("aten::") || !op->hasSchema()) continue;
    const std::string full_name = toString(name);
    if (full_name == "aten::copy_") {
      aten.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&run_copy>());
    } else if (op->hasKernelForDispatchKey(DispatchKey::CPU)) {
      aten.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_operator>());
    }
  }
}

void fail(const char* message) { failure = message; }
int get_device() { return current_device; }
void set_device(int index) { current_device = index; }
int64_t get_stream() { return current_stream; }
void set_stream(int64_t id) { current_stream = id; }
int64_t allocated_bytes(int device) { return allocated[device]; }
int64_t peak_bytes(int device) { return peak[device]; }
void reset_peak(int device) { peak[device] = allocated[device]; }
bool is_pinned(const void* address) { return is_pinned_memory(address); }

// An allocation's number, which is never used again, or 0.
int64_t block_at(const void* address) {
  const Block* block = find_block(address);
  return block ? block->id : 0;
}

// The stream whose later work may be given this memory as soon as it is freed.
int64_t stream_at(const void* address) {
  const Block* block = find_block(address);
  return block ? block->stream : 0;
}

// Whether reading or writing here would race with the default stream's work after a tick.
bool is_in_use(const char* begin, int64_t bytes, bool writes, int64_t since) {
  const int64_t block = block_at(begin);
  std::lock_guard lock(guard);
  for (auto use = uses.rbegin(); use != uses.rend() && use->tick > since; ++use) {
    const bool overlaps = use->block == block && use->begin < begin + bytes && begin < use->end;
    if (overlaps && (writes || use->writes)) return true;
  }
  return false;
}

// Gives the text of an out-of-memory error, or null.
const char* resize(StorageImpl* storage, int64_t bytes) {
  thread_local std::string message;
  try {
    at::native::resize_bytes_cpu(storage, bytes);
  } catch (const OutOfMemoryError& error) {
    return (message = error.what_without_backtrace()).c_str();
  }
  note_use(storage->data(), bytes, true);
  return nullptr;
}
}
