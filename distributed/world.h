#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape::distributed {

/// The processes of one MPI job. Make one at the top of `main`. Outside mpirun it is a job of one.
/// Ranks that share cores share them out, unless the thread count was set.
///
/// Every rank must make the same calls in the same order. If a rank leaves early, the others throw.
class World {
 public:
  World();
  World(const World&) = delete;
  ~World();

  /// This process's number from 0, and how many there are.
  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Adds a contiguous float tensor up over all ranks, in place.
  void sum(const Tensor& values);
  /// Gives every rank the values of rank 0.
  void broadcast(const Tensor& values);

  /// Starts a sum that goes on during `poll` calls, until `finish` waits for all that were started. It
  /// goes into `totals` if that is given, which lets MPI choose faster ways than in place.
  void start_sum(const Tensor& values, const Tensor& totals = {});
  void poll();
  void finish();

 private:
  struct Mpi;

  std::unique_ptr<Mpi> mpi_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace backtape::distributed
