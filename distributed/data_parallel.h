#pragma once

#include <backtape/data/loader.h>
#include <backtape/distributed/world.h>
#include <backtape/nn/module.h>

namespace backtape::distributed {

/// How gradients are exchanged.
struct DataParallelOptions {
  int64_t bucket_bytes = int64_t{1} << 20;  ///< Gradients are sent in pieces of about this size.
};

/// For as long as it lives, all ranks train one model. It gives each the state and loader seed of rank 0,
/// makes the loader hand out this rank's share of each batch, and makes `backward()` give the
/// gradients of the whole batch. Losses, batch norm and dropout are those of the whole batch too.
class DataParallel final : data::ProcessGroup {
 public:
  DataParallel(World& world, nn::Module& model, data::DataLoader& loader, DataParallelOptions options = {});
  DataParallel(const DataParallel&) = delete;
  ~DataParallel();

  /// For a loss of your own: `sum(x)`, added up over the ranks. It has a gradient.
  Tensor batch_sum(const Input& x) const;

  /// Gives every rank the buffers of rank 0. `nn::train` does it each epoch.
  void share_buffers() override;

 private:
  int rank() const override { return world_.rank(); }
  int size() const override { return world_.size(); }
  void sum(const Tensor& values) override;
  /// Throws unless all ranks give the same `call`. A few `values` can be added up on the way.
  void meet(int64_t call, const Tensor& values = {});

  /// A parameter's part of a bucket.
  struct Slot {
    Tensor reached{};   // one element, above 0 if backward reached the parameter
    Tensor gradient{};  // laid out as the parameter is
  };
  struct Member {
    Tensor parameter;
    std::size_t bucket = 0;
    Slot own{};
    Slot total{};      // over all ranks
    Tensor earlier{};  // the gradient from before this backward pass
    bool has_arrived = false;
  };
  struct Bucket {
    Tensor own;
    Tensor totals;
    int64_t members = 0;
    int64_t arrived = 0;
  };
  void send_next_bucket();
  void fill_bucket(std::size_t first, std::size_t end);
  void take(Member& member, const Tensor& gradient);
  void finish_backward();

  World& world_;
  nn::Module& model_;
  data::DataLoader& loader_;
  std::vector<Member> members_;
  std::vector<Bucket> buckets_;
  std::vector<HookHandle> hooks_;
  std::size_t buckets_sent_ = 0;
  bool in_backward_ = false;
};

}  // namespace backtape::distributed
