// Each operand's axes get labels. Pairs of operands are then contracted by `matmul`, the most shrinking pair first.

#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>
#include <bitset>

namespace backtape {
namespace {

using namespace detail;

/// A letter's label is its code. The axes of an ellipsis have those below kMaxRank, aligned at the last.
using LabelSet = std::bitset<128>;

LabelSet set_of(const Shape& labels) {
  LabelSet set;
  for (const int64_t label : labels) set.set(label);
  return set;
}

int64_t place_of(const Shape& labels, int64_t label) { return std::ranges::find(labels, label) - labels.begin(); }

Shape those_in(const Shape& labels, const LabelSet& set) {
  Shape found;
  for (const int64_t label : labels) {
    if (set[label]) found.push_back(label);
  }
  return found;
}

/// The labels of one term of the equation, whose ellipsis has `hidden` axes.
Shape labels_of(std::string_view term, int64_t hidden) {
  Shape labels;
  for (size_t i = 0; i < term.size(); ++i) {
    if (term.substr(i, 3) == "..." && term.find("...") == i) {
      for (int64_t axis = kMaxRank - hidden; axis < kMaxRank; ++axis) labels.push_back(axis);
      i += 2;
    } else if (term[i] != ' ') {
      require((term[i] | 32) >= 'a' && (term[i] | 32) <= 'z', R"("{}" may hold only letters and one "...")", term);
      labels.push_back(term[i]);
    }
  }
  return labels;
}

struct Factor {
  Tensor values;
  Shape labels;

  /// With the axes in the order of other labels.
  Tensor arranged(const Shape& wanted) const {
    Shape order;
    for (const int64_t label : wanted) order.push_back(place_of(labels, label));
    return std::ranges::is_sorted(order) ? values : values.permute(order);
  }
  /// Takes the diagonal along each label that repeats.
  void merge_repeats() {
    for (int64_t axis = 0; axis < labels.size(); ++axis) {
      const int64_t label = labels[axis];
      const int64_t first = place_of(labels, label);
      if (first == axis) continue;
      require(values.size(first) == values.size(axis), "the label {:c} names axes of different sizes in {}",
              static_cast<char>(label), values.shape());
      values = diagonal(values, 0, first, axis);
      labels = joined(labels.without(axis).without(first), {label});
      return merge_repeats();
    }
  }
  void sum_all_but(const LabelSet& needed) {
    Axes axes;
    for (const int64_t label : labels) {
      if (!needed[label]) axes.push_back(place_of(labels, label));
    }
    if (!axes.empty()) values = sum(values, axes), labels = those_in(labels, needed);
  }
};

class Contraction {
 public:
  Contraction(std::string_view equation, ArrayRef<Tensor> operands) {
    const size_t arrow = std::min(equation.find("->"), equation.size());
    std::string_view terms = equation.substr(0, arrow);
    require(std::ranges::count(terms, ',') + 1 == std::ssize(operands), "\"{}\" does not have {} operands", equation,
            operands.size());
    std::ranges::fill(sizes_, 1);
    int64_t most_hidden = 0;
    std::array<int, LabelSet().size()> counts{};
    for (const Tensor& operand : operands) {
      const std::string_view term = terms.substr(0, terms.find(','));
      terms.remove_prefix(std::min(term.size() + 1, terms.size()));
      const Shape labels = labels_of(term, operand.dim() - labels_of(term, 0).size());
      require(labels.size() == operand.dim(), "\"{}\" does not name the axes of {}", term, operand.shape());
      most_hidden = std::max(most_hidden, labels.size() - labels_of(term, 0).size());
      for (int64_t axis = 0; axis < operand.dim(); ++axis) {
        int64_t& size = sizes_[labels[axis]];
        require(operand.size(axis) == size || operand.size(axis) == 1 || size == 1,
                "axis {} of {} does not fit another operand's, of size {}", axis, operand.shape(), size);
        if (size == 1) size = operand.size(axis);
        ++counts[labels[axis]];
      }
      factors_.push_back({operand, labels});
    }
    result_ = labels_of(arrow < equation.size() ? equation.substr(arrow + 2) : "...", most_hidden);
    for (int64_t letter = 'A'; arrow == equation.size() && letter <= 'z'; ++letter) {
      if (counts[letter] == 1) result_.push_back(letter);
    }
    for (const int64_t label : result_) {
      require(counts[label] > 0 && std::ranges::count(result_, label) == 1,
              "the result of \"{}\" repeats the label {:c}, or no operand has it", equation, static_cast<char>(label));
    }
  }

  Tensor run() {
    for (Factor& factor : factors_) {
      factor.merge_repeats();
      for (int64_t axis = factor.labels.size(); axis-- > 0;) {  // one that broadcasts is as good as absent
        if (factor.values.size(axis) == sizes_[factor.labels[axis]]) continue;
        factor = {factor.values.squeeze(axis), factor.labels.without(axis)};
      }
    }
    for (size_t i = 0; i < factors_.size(); ++i) factors_[i].sum_all_but(needed_beside(i, i));
    while (factors_.size() > 1) {
      const auto [first, second] = best_pair();
      factors_[first] = product(factors_[first], factors_[second], needed_beside(first, second));
      factors_.erase(factors_.begin() + static_cast<int64_t>(second));
    }
    return factors_[0].arranged(result_);
  }

 private:
  LabelSet needed_beside(size_t first, size_t second) const {
    LabelSet needed = set_of(result_);
    for (size_t i = 0; i < factors_.size(); ++i) {
      if (i != first && i != second) needed |= set_of(factors_[i].labels);
    }
    return needed;
  }

  Shape shape_of(Shape labels) const {
    for (int64_t& item : labels) item = sizes_[item];
    return labels;
  }

  /// An exported order must not depend on the sizes.
  double elements_in(const LabelSet& labels) const {
    if (is_exporting()) return std::pow(16, labels.count());
    double count = 1;
    for (size_t label = 0; label < labels.size(); ++label)
      count *= labels[label] ? static_cast<double>(sizes_[label]) : 1;
    return count;
  }

  /// Of the pairs that share a label, the one whose product adds least to the elements held.
  std::pair<size_t, size_t> best_pair() const {
    std::pair<size_t, size_t> best = {0, 1};
    std::pair<bool, double> least = {true, INFINITY};
    for (size_t i = 0; factors_.size() > 2 && i < factors_.size(); ++i) {
      for (size_t j = i + 1; j < factors_.size(); ++j) {
        const auto [a, b] = std::pair(set_of(factors_[i].labels), set_of(factors_[j].labels));
        const std::pair cost((a & b).none(),
                             elements_in((a | b) & needed_beside(i, j)) - elements_in(a) - elements_in(b));
        if (cost < least) least = cost, best = {i, j};
      }
    }
    return best;
  }

  Factor product(const Factor& a, const Factor& b, const LabelSet& needed) const {
    const LabelSet shared = set_of(a.labels) & set_of(b.labels);
    const Shape batch = those_in(a.labels, shared & needed);
    const Shape inner = those_in(a.labels, shared & ~needed);
    const Shape rows = those_in(a.labels, ~shared);
    const Shape columns = those_in(b.labels, ~shared);
    const auto matrices = [&](const Factor& x, const Shape& down, const Shape& across) {
      return x.arranged(joined(joined(batch, down), across))
          .reshape(joined(shape_of(batch), {shape_of(down).numel(), shape_of(across).numel()}));
    };
    const auto [left, right] = std::pair(matrices(a, rows, inner), matrices(b, inner, columns));
    const Shape labels = joined(joined(batch, rows), columns);
    if (inner.empty()) return {(left * right).reshape(shape_of(labels)), labels};
    // Dot products would leave the tile idle, and it takes no integers.
    const bool suits_tile =
        (!rows.empty() || !columns.empty()) && is_floating(left.dtype()) && left.dtype() == right.dtype();
    const Tensor result = suits_tile ? matmul(left, right) : sum(left.unsqueeze(-2) * right.mT().unsqueeze(-3), -1);
    return {result.reshape(shape_of(labels)), labels};
  }

  pool::Vector<Factor> factors_;
  Shape result_;
  std::array<int64_t, LabelSet().size()> sizes_{};
};

}  // namespace

Tensor einsum(std::string_view equation, ArrayRef<Tensor> operands, Location where) {
  const OpScope scope("einsum", where);
  return Contraction(equation, operands).run();
}

}  // namespace backtape
