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

void Profiler::begin(const OpScope& op) {
  auto row =
      std::ranges::find_if(rows_, [&](const Row& one) { return one.backward == op.backward && one.op == op.name; });
  if (row == rows_.end()) row = rows_.insert(row, {op.name, op.backward});
  ++row->calls;
  running_.push_back({static_cast<size_t>(row - rows_.begin()), std::chrono::steady_clock::now()});
}

void Profiler::produced(const Tensor& value) {
  if (running_.empty()) return;
  Row& row = rows_[running_.back().row];
  if (row.backward || !value.impl().base) row.bytes += value.nbytes();  // a view takes no memory
}

void Profiler::end(const OpScope& /*op*/) noexcept {
  if (running_.empty()) return;
  const auto [row, start] = running_.back();
  rows_[row].seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  running_.pop_back();
}

std::vector<Profiler::Row> Profiler::rows() const {
  std::vector<Row> sorted = rows_;
  std::ranges::stable_sort(sorted, std::greater(), &Row::seconds);
  return sorted;
}

std::string Profiler::table() const {
  double total = 0;
  for (const Row& row : rows_) total += row.seconds;
  std::vector<std::vector<std::string>> lines = {{"Op", "Pass", "Calls", "ms", "Share", "Bytes"}};
  for (const Row& row : rows()) {
    lines.push_back({row.op, row.backward ? "backward" : "forward", std::to_string(row.calls),
                     fmt::format("{:.3f}", 1e3 * row.seconds), fmt::format("{:.1f}%", 100 * row.seconds / total),
                     std::to_string(row.bytes)});
  }
  return format_table(lines, 2);
}

}  // namespace backtape
