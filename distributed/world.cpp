#include <backtape/autograd/cpu/platform.h>
#include <backtape/autograd/cpu/thread_pool.h>
#include <backtape/autograd/ops/factories.h>
#include <backtape/distributed/world.h>

#include <mpi.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>

namespace backtape::distributed {
namespace {

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("MPI failed: {}", text.data());
}

int count_of(int64_t elements) {
  require(elements <= INT_MAX, "MPI cannot send {} elements at once", elements);
  return static_cast<int>(elements);
}

/// Whether Open MPI bound this rank to cores without being asked to.
bool is_bound_by_default() {
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  const auto choices = {"OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_rmaps_base_mapping_policy",
                        "OMPI_MCA_hwloc_base_cpu_set", "OMPI_MCA_hwloc_base_cpu_list", "OMPI_MCA_orte_rankfile"};
  return is_set("OMPI_MCA_orte_bound_at_launch") && std::ranges::none_of(choices, is_set);
}

/// Shares this machine's cores out among its ranks, and returns how many stay idle.
int share_cores(MPI_Comm world) {
  MPI_Comm machine = MPI_COMM_NULL;
  MPI_Comm cores = MPI_COMM_NULL;
  int on_machine = 1;
  int on_my_cores = 1;
  int place = 0;
  check(MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine));
  check(MPI_Comm_split(machine, platform::first_core(), 0, &cores));
  MPI_Comm_size(machine, &on_machine);
  MPI_Comm_size(cores, &on_my_cores);
  MPI_Comm_rank(cores, &place);
  int bound = place == 0 ? platform::usable_cores() : 0;
  check(MPI_Allreduce(MPI_IN_PLACE, &bound, 1, MPI_INT, MPI_SUM, machine));
  MPI_Comm_free(&cores);
  MPI_Comm_free(&machine);
  const int idle = std::max(0, platform::parents_cores() - bound);
  const bool unbinds = idle > 0 && is_bound_by_default();
  if (unbinds) platform::take_parents_cores();
  kernels::share_cores_among(unbinds ? on_machine : on_my_cores);
  return unbinds ? 0 : idle;
}

void require_whole_job(int size) {
  require(
      launched_processes() <= size,
      "the launcher started {} processes, but this MPI sees {}, so each would train alone. Use the mpirun of the MPI "
      "that backtape was built with, or srun --mpi=pmix",
      launched_processes(), size);
}

}  // namespace

/// A rank that leaves tells the next one how many operations it took part in. If that one is waiting
/// for a later operation, it would wait for ever.
struct World::Mpi {
  MPI_Comm ranks = MPI_COMM_NULL;
  bool was_started_here = false;
  bool is_broken = false;
  std::vector<MPI_Request> requests;
  std::vector<Tensor> buffers;
  int64_t operations = 0;
  MPI_Request farewell = MPI_REQUEST_NULL;
  int64_t neighbours_operations = INT64_MAX;

  MPI_Request* next_request(const Tensor& buffer) {
    ++operations;
    buffers.push_back(buffer);
    return &requests.emplace_back();
  }

  bool all_done() {
    int done = 0;
    check(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE));
    return done != 0;
  }
};

World::World() {
  int running = 0;
  MPI_Initialized(&running);
  if (running == 0 && !platform::is_mpi_rank()) {
    require_whole_job(1);
    return;
  }
  mpi_ = std::make_unique<Mpi>();
  mpi_->was_started_here = running == 0;
  int provided = 0;
  if (running == 0) check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided));
  check(MPI_Comm_dup(MPI_COMM_WORLD, &mpi_->ranks));
  MPI_Comm_set_errhandler(mpi_->ranks, MPI_ERRORS_RETURN);
  MPI_Comm_rank(mpi_->ranks, &rank_);
  MPI_Comm_size(mpi_->ranks, &size_);
  require_whole_job(size_);
  check(MPI_Irecv(&mpi_->neighbours_operations, 1, MPI_INT64_T, (rank_ + size_ - 1) % size_, 0, mpi_->ranks,
                  &mpi_->farewell));
  idle_cores_ = share_cores(mpi_->ranks);
}

World::~World() {
  // A rank that ends without MPI_Finalize makes mpirun end the whole job, which is right after a failure.
  if (!mpi_ || mpi_->is_broken || !mpi_->requests.empty() || std::uncaught_exceptions() > 0) return;
  MPI_Send(&mpi_->operations, 1, MPI_INT64_T, (rank_ + 1) % size_, 0, mpi_->ranks);
  MPI_Wait(&mpi_->farewell, MPI_STATUS_IGNORE);
  MPI_Comm_free(&mpi_->ranks);
  if (mpi_->was_started_here) MPI_Finalize();
}

void World::start_sum(const Tensor& values, const Tensor& totals) {
  const Tensor& target = totals.defined() ? totals : values;
  require(is_floating(values.dtype()) && values.is_contiguous(), "World: only contiguous float tensors can be summed");
  require(target.dtype() == values.dtype() && target.shape() == values.shape() && target.is_contiguous(),
          "World: the totals of {} {} need contiguous room of that type and shape", values.dtype(), values.shape());
  if (!mpi_) {
    if (totals.defined()) totals.detach().copy_(values.detach());
    return;
  }
  mpi_->buffers.push_back(target);
  const void* const source = target.data_ptr() == values.data_ptr() ? MPI_IN_PLACE : values.data_ptr();
  check(MPI_Iallreduce(source, target.mutable_data_ptr(), count_of(values.numel()),
                       values.dtype() == kFloat32 ? MPI_FLOAT : MPI_DOUBLE, MPI_SUM, mpi_->ranks,
                       mpi_->next_request(values)));
}

void World::poll() {
  if (mpi_) mpi_->all_done();
}

void World::finish() {
  if (!mpi_) return;
  while (!mpi_->all_done()) {
    int has_left = 0;
    check(MPI_Test(&mpi_->farewell, &has_left, MPI_STATUS_IGNORE));
    mpi_->is_broken = has_left != 0 && mpi_->neighbours_operations < mpi_->operations;
    require(!mpi_->is_broken, "rank {} has left the job, and rank {} still needs it", (rank_ + size_ - 1) % size_,
            rank_);
  }
  mpi_->requests.clear();
  mpi_->buffers.clear();
}

void World::sum(const Tensor& values) {
  start_sum(values);
  finish();
}

void World::broadcast(const Tensor& values) {
  if (!mpi_) return;
  const Tensor plain = empty(values.shape(), values.dtype()).copy_(values.detach());
  check(MPI_Ibcast(plain.mutable_data_ptr(), count_of(plain.nbytes()), MPI_BYTE, 0, mpi_->ranks,
                   mpi_->next_request(plain)));
  finish();
  values.detach().copy_(plain);
}

}  // namespace backtape::distributed
