#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/distributed/data_parallel.h>
#include <backtape/nn/modules/normalization.h>

#include <algorithm>
#include <set>

namespace backtape::distributed {
namespace {

constexpr int64_t kFewValues = 6;
constexpr int64_t kGradientsCall = -1;

}  // namespace

DataParallel::DataParallel(World& world, nn::Module& model, data::DataLoader& loader, DataParallelOptions options)
    : world_(world), model_(model), loader_(loader) {
  if (world.size() == 1) return;
  std::string outline = fmt::format("{} {}", loader.dataset().size(), loader.size());
  for (const auto& [name, values] : model.state_dict())
    outline += fmt::format("{}{}{}", name, values.dtype(), values.shape());
  const auto own = static_cast<int64_t>(std::hash<std::string>()(outline));
  const data::DataLoader::Position start = loader.position();
  const Tensor agreed =
      tensor({own, static_cast<int64_t>(start.seed), static_cast<int64_t>(default_generator().state())});
  world.broadcast(agreed);
  require(agreed[0].item<int64_t>() == own,
          "DataParallel: rank {} has another model, dataset size or batch size than rank 0", world.rank());
  for (const auto& [name, values] : model.state_dict()) world.broadcast(values);
  loader.seek({static_cast<std::uint64_t>(agreed[1].item<int64_t>()), start.epoch, start.batch});
  generator.set_state(static_cast<std::uint64_t>(agreed[2].item<int64_t>()));
  // These see a part of a batch even if it did not come from the loader, as a generator's noise does not.
  for (const auto& [name, module] : model.named_modules()) {
    if (const auto* norm = dynamic_cast<const nn::BatchNorm*>(module)) norm->running_mean.impl().sharded = true;
  }

  // Backward reaches the last layers first.
  for (const Tensor& parameter : model.parameters()) members_.push_back({parameter});
  std::ranges::reverse(members_);
  int64_t bytes = 0;
  for (size_t first = 0, end = 1; end <= members_.size(); ++end) {
    bytes += members_[end - 1].parameter.nbytes();
    if (end < members_.size() && bytes < options.bucket_bytes &&
        members_[end].parameter.dtype() == members_[first].parameter.dtype())
      continue;
    fill_bucket(std::exchange(first, end), end);
    bytes = 0;
  }
  for (Member& member : members_) {
    hooks_.push_back(member.parameter.register_hook(
        [this, &member](const Tensor& gradient) { return take(member, gradient), Tensor(); }));
  }
  loader.join(this);
}

DataParallel::~DataParallel() {
  for (const HookHandle& hook : hooks_) hook.remove();
  if (loader_.group() == this) loader_.join(nullptr);
}

Tensor DataParallel::batch_sum(const Input& x) const {
  const OpScope scope("batch_sum", x.where);
  const Tensor own = backtape::sum(x).to(is_floating(x.dtype()) ? x.dtype() : kFloat64);
  return world_.size() == 1 ? own : sum_over_ranks(own);
}

void DataParallel::meet(int64_t call, const Tensor& values) {
  // The numbers agree if their mean and their mean square do.
  const auto number = static_cast<double>(call % 1'000'003);
  double message[2 + kFewValues] = {number, number * number};
  const Tensor whole = from_blob(std::span(message), {2 + kFewValues});
  const auto carried = [&] { return detail::alias(whole, values.shape(), values.strides(), 2); };
  if (values.defined()) detail::copy_into(carried(), values);
  world_.sum(whole);
  require(
      message[0] == number * size() && message[1] == number * number * size(),
      "DataParallel: the ranks are at different steps. Each must compute the same losses and backward passes in the "
      "same order; compute a figure for one rank alone under a NoGradGuard");
  if (values.defined()) detail::copy_into(values, carried());
}

void DataParallel::sum(const Tensor& values) {
  const bool are_few = values.numel() <= kFewValues;
  meet(values.nbytes(), are_few ? values : Tensor());
  if (!are_few) world_.sum(values);
}

void DataParallel::fill_bucket(size_t first, size_t end) {
  const std::span<Member> members = std::span(members_).subspan(first, end - first);
  int64_t size = 0;
  for (const Member& member : members) size += member.parameter.numel() + 1;
  const DType type = members[0].parameter.dtype();
  const Bucket bucket{zeros({size}, type), zeros({size}, type), std::ssize(members)};
  for (int64_t at = 0; Member & member : members) {
    const auto slot_in = [&](const Tensor& values) {
      return Slot{detail::alias(values, {}, {}, at),
                  detail::alias(values, member.parameter.shape(), member.parameter.strides(), at + 1)};
    };
    member.bucket = buckets_.size();
    member.own = slot_in(bucket.own);
    member.total = slot_in(bucket.totals);
    at += member.parameter.numel() + 1;
  }
  buckets_.push_back(bucket);
}

void DataParallel::send_next_bucket() {
  const Bucket& bucket = buckets_[buckets_sent_++];
  world_.start_sum(bucket.own, bucket.totals);
}

void DataParallel::take(Member& member, const Tensor& gradient) {
  if (detail::context.after_backward == nullptr) return;  // a functional `grad` stays local
  require(!member.has_arrived && gradient.dtype() == member.own.gradient.dtype(),
          "DataParallel: a backward pass failed or was nested, or the model changed its type");
  if (!in_backward_) meet(kGradientsCall);
  if (!std::exchange(in_backward_, true)) detail::context.after_backward->emplace_back([this] { finish_backward(); });
  detail::map_into(member.own.gradient, {kernels::of(gradient.dtype()).scale_to[gradient.dtype()], loader_.share()},
                   gradient);
  member.own.reached.fill_(1);
  member.earlier = member.parameter.grad();
  member.parameter.set_grad({});
  member.has_arrived = true;
  ++buckets_[member.bucket].arrived;
  // Every rank must start the buckets in one order.
  while (buckets_sent_ < buckets_.size() && buckets_[buckets_sent_].arrived == buckets_[buckets_sent_].members) {
    send_next_bucket();
  }
  world_.poll();
}

void DataParallel::finish_backward() {
  for (Member& member : members_) {
    if (std::exchange(member.has_arrived, false)) continue;
    member.own.gradient.zero_();
    member.own.reached.zero_();
    member.earlier = member.parameter.grad();
  }
  while (buckets_sent_ < buckets_.size()) send_next_bucket();
  world_.finish();
  for (Member& member : members_) {
    const Tensor earlier = std::exchange(member.earlier, Tensor());
    const auto& [reached, gradient] = member.total;
    if (reached.item() > 0) member.parameter.set_grad(earlier.defined() ? earlier + gradient : gradient.clone());
  }
  for (Bucket& bucket : buckets_) bucket.arrived = 0;
  buckets_sent_ = 0;
  in_backward_ = false;
}

void DataParallel::share_buffers() {
  std::set<const void*> parameters;
  for (const Member& member : members_) parameters.insert(detail::data(member.parameter));
  for (const auto& [name, values] : model_.state_dict()) {
    if (!parameters.contains(detail::data(values))) world_.broadcast(values);
  }
}

}  // namespace backtape::distributed
