#pragma once

// A call of a program is one primitive. Its derivatives and its batches are programs too, which are made by tracing
// the transform of its interpretation.

#include <backtape/autograd/compiler/recent.h>
#include <backtape/autograd/compiler/trace.h>

namespace backtape::detail {

/// Make it with std::make_shared.
class Executable : public std::enable_shared_from_this<Executable> {
 public:
  /// `changed` names the inputs that the caller overwrites after each call.
  Executable(Program traced, std::vector<std::size_t> changed, Location caller);

  /// It is an op. An output that the program left undefined stays so.
  Values call(Inputs inputs) const;
  /// What such a call would run.
  std::string describe(Inputs inputs) const;

  const Program program;

 private:
  struct Planned;
  struct Variant;
  struct Call;

  std::shared_ptr<Variant> variant_for(Inputs inputs) const;
  Program program_for(const Variant& variant, Inputs inputs) const;
  /// Calls the program that `function` is traced to, which is kept under the key.
  Values call_derived(const Key& key, const Values& inputs, const ListFunction& function) const;

  std::vector<std::size_t> changed_;
  Location where_;
  mutable Recent<Variant> variants_;
  mutable Recent<const Executable> derived_;
};

}  // namespace backtape::detail
