#include <backtape/autograd/entry.h>
#include <backtape/nn/family.h>

namespace backtape::nn {
namespace {

/// The backward passes, by their counts, that last reached each kind of tree.
struct Sightings {
  std::uint64_t listed = 0;
  std::uint64_t unlisted = 0;
  std::string stray;
};
thread_local Sightings seen;

struct Watched {
  std::shared_ptr<Family> family;
  std::string description;
};

struct Watcher {
  const Watched* watched;  // a plain pointer, so that copying the hook allocates nothing

  Tensor operator()(const Tensor& /*gradient*/) const {
    const std::uint64_t now = detail::context.backward_count;
    if (watched->family->root().listed.load(std::memory_order_relaxed)) {
      seen.listed = now;
    } else {
      seen.unlisted = now;
      seen.stray = watched->description;
    }
    if (seen.listed == now) require_no_stray_parameter();
    return {};
  }
};

std::vector<std::shared_ptr<Hook>>& hooks_of(const Tensor& leaf) {
  return leaf.impl().edge.entry->outputs()[0].watch->hooks;
}

}  // namespace

void watch_parameter(const Tensor& parameter, std::shared_ptr<Family> family, std::string name) {
  struct Owner : Watched {
    Hook hook = Watcher{this};
  };
  const auto owner = std::make_shared<Owner>();
  owner->family = std::move(family);
  owner->description = fmt::format("{} {}", name, parameter.shape());
  hooks_of(parameter).emplace_back(owner, &owner->hook);
}

void mark_listed(const Tensor& parameter) {
  if (!parameter.impl().edge.entry || !parameter.is_leaf()) return;
  for (const auto& hook : hooks_of(parameter)) {
    if (const auto* watcher = hook->target<Watcher>()) watcher->watched->family->root().listed = true;
  }
}

void require_no_stray_parameter() {
  require(seen.unlisted == 0 || seen.unlisted != detail::context.backward_count,
          "the parameter {} gets a gradient, but its layer is not part of any model that is trained. Register "
          "it, as in `Linear& fc = add(\"fc\", Linear(...))`, or freeze it with requires_grad_(false)",
          seen.stray);
}

}  // namespace backtape::nn
