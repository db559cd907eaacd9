#include "apps/mnist/ranks.h"

#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/parallel.h>
#ifdef BACKTAPE_WITH_MPI
#include <backtape/distributed/data_parallel.h>
#endif

namespace backtape::mnist {

#ifdef BACKTAPE_WITH_MPI

Ranks::Ranks()
    : world_(std::make_shared<distributed::World>()),
      rank_(world_->rank()),
      size_(world_->size()),
      idle_cores_(world_->idle_cores()) {}

void Ranks::meet() const { world_->sum(zeros({1})); }

std::shared_ptr<void> Ranks::share_out(nn::Module& model, data::DataLoader& loader) const {
  return std::make_shared<distributed::DataParallel>(*world_, model, loader);
}

#else

Ranks::Ranks() { require(launched_processes() <= 1, "this build has no MPI; install libopenmpi-dev, and build again"); }
void Ranks::meet() const {}
std::shared_ptr<void> Ranks::share_out(nn::Module& /*model*/, data::DataLoader& /*loader*/) const { return nullptr; }

#endif

}  // namespace backtape::mnist
