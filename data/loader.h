#pragma once

#include <backtape/autograd/ops/indexing.h>
#include <backtape/autograd/shard.h>
#include <backtape/data/dataset.h>

#include <optional>

namespace backtape::data {

/// A random change to a batch of inputs.
using Augmentation = std::function<Tensor(const Tensor& x, Generator& generator)>;

/// Processes that train one model together; distributed::DataParallel is one.
class ProcessGroup : public BatchShard {
 public:
  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual void share_buffers() = 0;

 protected:
  ~ProcessGroup() = default;
};

/// The size and order of the batches.
struct LoaderOptions {
  int64_t batch = 1;
  bool shuffle = false;                 ///< A new order for each epoch.
  bool drop_last = false;               ///< Leave out a last batch that is not full.
  std::optional<std::uint64_t> seed{};  ///< By default, drawn from the thread's generator if one is needed.
  Augmentation augment{};
};

/// Cuts a dataset into batches: `for (const auto& [x, y] : loader)` runs one epoch. The seed, the epoch
/// and the batch's number alone decide what it holds.
class DataLoader {
 public:
  explicit DataLoader(Dataset dataset, LoaderOptions options = {});

  const Dataset& dataset() const { return dataset_; }
  /// Batches in an epoch.
  int64_t size() const;

  /// Where the loader stands; with it, another loader goes on exactly as this one would.
  struct Position {
    std::uint64_t seed = 0;
    int64_t epoch = 0;
    int64_t batch = 0;  ///< How many of this epoch's were taken.
  };
  const Position& position() const { return position_; }
  void seek(const Position& position);
  /// Goes on to the next epoch if this one was begun.
  void leave_broken_epoch();

  /// The next batch, from one epoch into the next without end.
  Batch next();

  /// From now on, or until null is given, hands out only this rank's part of each batch.
  void join(ProcessGroup* group) { group_ = group; }
  ProcessGroup* group() const { return group_; }
  /// The weight of that part in the last batch.
  double share() const { return group_ != nullptr ? group_->share : 1; }

  struct Iterator {
    DataLoader* loader;
    int64_t left;
    Batch batch{};

    const Batch& operator*() const { return batch; }
    Iterator& operator++();
    bool operator==(std::default_sentinel_t /*end*/) const { return left < 0; }
  };
  /// Starts an epoch, leaving any that was broken off.
  Iterator begin();
  static std::default_sentinel_t end() { return {}; }

 private:
  Slice own_part(int64_t examples) const;

  ProcessGroup* group_ = nullptr;
  Dataset dataset_;
  LoaderOptions options_;
  Position position_;
  Tensor order_;
};

}  // namespace backtape::data
