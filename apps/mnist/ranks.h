#pragma once

// This process's place in an MPI job. Without mpirun, or in a build without MPI, it is alone.

#include <backtape/data/loader.h>
#include <backtape/nn/module.h>

namespace backtape::distributed {
class World;
}

namespace backtape::mnist {

class Ranks {
 public:
  Ranks();

  int rank() const { return rank_; }
  int size() const { return size_; }
  int idle_cores() const { return idle_cores_; }
  /// Returns once every rank has called it.
  void meet() const;
  /// All ranks train the model together while the result lives.
  std::shared_ptr<void> share_out(nn::Module& model, data::DataLoader& loader) const;

 private:
  std::shared_ptr<distributed::World> world_;
  int rank_ = 0;
  int size_ = 1;
  int idle_cores_ = 0;
};

}  // namespace backtape::mnist
