#include <backtape/autograd/ops.h>
#include <backtape/autograd/tools/observers.h>
#include <backtape/autograd/tools/tape_views.h>

#include <algorithm>

namespace backtape {

void AnomalyGuard::produced(const Tensor& value) {
  if (!is_floating(value.dtype())) return;
  const Tensor values = value.detach();
  const Tensor places = nonzero(options_.allow_infinity ? isnan(values) : !isfinite(values));
  if (places.size(0) == 0) return;
  const Shape first(places[0].to_vector<int64_t>());
  Tensor element = values;
  for (const int64_t index : first) element = element[index];
  fail("{} {} at element {} of its {} {}", places.size(0) == 1 ? "there is" : "the first of several faults is",
       std::isnan(element.item()) ? "NaN"
       : element.item() > 0       ? "infinity"
                                  : "-infinity",
       first, value.shape(), detail::context.op != nullptr && detail::context.op->backward ? "gradient" : "result");
}

Profiler::Profiler(ProfilerOptions options) {
  if (options.threads != 0) simulation_.emplace(options.threads);
}

double Profiler::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

void Profiler::begin(const OpScope& op) {
  auto row =
      std::ranges::find_if(rows_, [&](const Row& one) { return one.backward == op.backward && one.op == op.name; });
  if (row == rows_.end()) row = rows_.insert(row, {op.name, op.backward});
  ++row->calls;
  running_.push_back({static_cast<size_t>(row - rows_.begin()), std::chrono::steady_clock::now(), overlapped()});
}

void Profiler::produced(const Tensor& value) {
  if (running_.empty()) return;
  Row& row = rows_[running_.back().row];
  if (row.backward || !value.impl().base) row.bytes += value.nbytes();  // a view takes no memory
}

void Profiler::end(const OpScope& /*op*/) noexcept {
  if (running_.empty()) return;
  const auto [row, start, overlapped_before] = running_.back();
  const double took = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  rows_[row].seconds += took;
  rows_[row].critical_seconds += took - (overlapped() - overlapped_before);
  running_.pop_back();
}

std::vector<Profiler::Row> Profiler::rows() const {
  std::vector<Row> sorted = rows_;
  std::ranges::stable_sort(sorted, std::greater(), &Row::critical_seconds);
  return sorted;
}

std::string Profiler::table() const {
  const double work = seconds();
  double total = 0;
  for (const Row& row : rows_) total += row.critical_seconds;
  std::vector<std::vector<std::string>> lines = {{"Op", "Pass", "Calls", "ms", "Share", "Bytes"}};
  if (simulation_) lines[0].insert(lines[0].end(), {"Work, ms", "Speed-up"});
  for (const Row& row : rows()) {
    lines.push_back({row.op, row.backward ? "backward" : "forward", std::to_string(row.calls),
                     fmt::format("{:.3f}", 1e3 * row.critical_seconds),
                     fmt::format("{:.1f}%", 100 * row.critical_seconds / total), std::to_string(row.bytes)});
    if (simulation_)
      lines.back().insert(lines.back().end(), {fmt::format("{:.3f}", 1e3 * row.seconds),
                                               fmt::format("{:.1f}", row.seconds / row.critical_seconds)});
  }
  if (!simulation_) return format_table(lines, 2);
  return format_table(lines, 2) +
         fmt::format("On {} simulated threads, {:.3f} ms of work has a critical path of {:.3f} ms.\n",
                     simulation_->count, 1e3 * work, 1e3 * (work - overlapped()));
}

}  // namespace backtape
