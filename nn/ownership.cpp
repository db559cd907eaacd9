#include <backtape/nn/ownership.h>

#include <pthread.h>

#include <mutex>
#include <set>

namespace backtape::nn {
namespace {

struct Owners {
  /// It forgets the others.
  Slots slots_holding(const Tensor& parameter) {
    std::erase_if(slots, [&](const auto& weak) {
      const auto slot = weak.lock();
      return !slot || !slot->holds(parameter);
    });
    return {slots.begin(), slots.end()};
  }

  std::set<std::weak_ptr<const internal::Slot>, std::owner_less<>> slots;
  std::atomic<bool> has_optimizer = false;
  bool is_refused = false;
};

struct Registry {
  std::mutex mutex;  // for every parameter's Owners too
  std::map<const void*, std::uint64_t> roots;
};

Registry& registry() {
  static auto* const only = new Registry;  // never destroyed: static modules may outlive any destructor
  return *only;
}

[[gnu::constructor]] void guard_registry_against_fork() {
  const auto unlock = [] { registry().mutex.unlock(); };
  pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
}

/// Null for a tensor that is no parameter.
Owners* owners_of(const Tensor& parameter) { return parameter.defined() ? parameter.attachment<Owners>() : nullptr; }

bool is_on_stack([[maybe_unused]] const void* address) {
#ifdef __linux__
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return false;
  void* lowest = nullptr;
  std::size_t size = 0;
  pthread_attr_getstack(&attributes, &lowest, &size);
  pthread_attr_destroy(&attributes);
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(lowest) < size;
#else
  return false;
#endif
}

/// C++ cannot list an object's members, but a pointer among them shows in its bytes.
[[gnu::no_sanitize_thread]] const void* word_at(const std::byte* place) {
  using Word [[gnu::may_alias]] = const void*;
  return *reinterpret_cast<const Word*>(place);
}

}  // namespace

void note_slot(const std::shared_ptr<internal::Slot>& slot) {
  const std::lock_guard lock(registry().mutex);
  if (Owners* owners = owners_of(slot->tensor)) owners->slots.insert(slot);
}

Slots slots_of(const Tensor& parameter) {
  const std::lock_guard lock(registry().mutex);
  Owners* const owners = owners_of(parameter);
  return owners != nullptr ? owners->slots_holding(parameter) : Slots();
}

Slots claim(const Tensor& parameter) {
  const std::lock_guard lock(registry().mutex);
  Owners& owners = *parameter.attachment<Owners>();
  owners.has_optimizer = true;
  return owners.slots_holding(parameter);
}

bool is_parameter(const Tensor& x) {
  const std::lock_guard lock(registry().mutex);
  return owners_of(x) != nullptr;
}

bool is_claimed(const Tensor& parameter) {
  const std::lock_guard lock(registry().mutex);
  const Owners* const owners = owners_of(parameter);
  return owners != nullptr && owners->has_optimizer;
}

void refuse_unless_claimed(const Tensor& parameter, std::string message) {
  const std::lock_guard lock(registry().mutex);
  Owners* const owners = owners_of(parameter);
  if (owners == nullptr || std::exchange(owners->is_refused, true)) return;
  parameter.register_hook([owners, message = std::move(message)](const Tensor& /*gradient*/) {
    require(owners->has_optimizer || !is_filling_grads(), "{}", message);
    return Tensor();
  });
}

void add_root(const Module& module, std::uint64_t birth) noexcept {
  const std::lock_guard lock(registry().mutex);
  try {
    registry().roots[&module] = birth;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a move must not fail for the sake of a check
  }
}

void remove_root(const Module& module) {
  const std::lock_guard lock(registry().mutex);
  registry().roots.erase(&module);
}

std::vector<const Module*> roots_held_by(std::span<const std::byte> object, const Module& owner, std::uint64_t birth) {
  const std::lock_guard lock(registry().mutex);
  const auto& roots = registry().roots;
  std::vector<const Module*> held;
  const auto end = roots.lower_bound(object.data() + object.size());
  for (auto member = roots.lower_bound(object.data()); member != end; ++member) {
    if (member->first != &owner) held.push_back(static_cast<const Module*>(member->first));
  }
  const auto* const own_end =
      reinterpret_cast<const std::byte*>(&owner) + sizeof(Module) - alignof(Module);  // less its end
  for (const std::byte* place = own_end; roots.size() > 1 && place + sizeof(void*) <= object.data() + object.size();
       place += sizeof(void*)) {
    const auto root = roots.find(word_at(place));
    if (root == roots.end() || root->second <= birth || is_on_stack(root->first)) continue;
    held.push_back(static_cast<const Module*>(root->first));
  }
  return held;
}

}  // namespace backtape::nn
