#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape::distributed {

/// The processes of one MPI job. Make one at the top of `main`. Outside mpirun it is a job of one.
/// Ranks that share cores share them out, unless the thread count was set. It throws under a launcher whose other
/// processes this MPI cannot reach.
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
  /// The launcher's cores on this machine to which no rank is bound. Open MPI's default binding leaves none: it is
  /// lifted where it would.
  int idle_cores() const { return idle_cores_; }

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
  int idle_cores_ = 0;
};

}  // namespace backtape::distributed
