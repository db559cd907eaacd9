#pragma once

#include <backtape/nn/layer.h>

namespace backtape::nn {

/// A function without parameters, as a layer.
class Functional : public Layer<Functional> {
 public:
  explicit Functional(const std::function<Tensor(const Tensor&)>& function);
  Tensor forward(const Tensor& x) const { return function_(x); }

 private:
  std::function<Tensor(const Tensor&)> function_;
};

/// Runs modules or functions one after another, each from a tensor to a tensor. They are named "0", "1" and so on.
class Sequential : public Layer<Sequential> {
 public:
  Sequential() = default;
  template <class... Modules>
    requires((std::derived_from<Modules, Module> || std::invocable<Modules&, const Tensor&>) && ...) &&
            (sizeof...(Modules) > 1 || !(std::same_as<Modules, Sequential> && ...))
  explicit Sequential(Modules... modules) {
    (append(std::move(modules)), ...);
  }
  /// Makes `Sequential{Sequential{...}}` nest, where C++ would take the inner for the outer. Clang 19
  /// does so regardless: `append` an only child there.
  struct Inner;
  Sequential(std::initializer_list<Inner> inner);

  /// Takes a module over, under the next number or a name, and returns it.
  template <std::derived_from<Module> M>
  M& append(std::string name, M module) {
    M& added = add(std::move(name), std::move(module));
    make_callable(added);
    return added;
  }
  Functional& append(std::string name, const std::function<Tensor(const Tensor&)>& function) {
    return append(std::move(name), Functional(function));
  }
  template <class M>
  auto& append(M module) {
    return append(std::to_string(size()), std::move(module));
  }

  int64_t size() const { return std::ssize(children()); }
  /// A child, counted from the end if negative, as its own type: `model.at<Linear>(0).weight`.
  template <class M = Module>
  M& at(int64_t index) const {
    auto* const child = dynamic_cast<M*>(&child_at(index));
    if (child == nullptr) fail("Sequential: module {} is {}", index, child_at(index).describe());
    return *child;
  }

  /// Runs them all.
  Tensor forward(const Input& x);
  /// Runs one child.
  Tensor forward(const Input& x, int64_t index);

 private:
  Module& child_at(int64_t index) const;
  std::unique_ptr<Module> rebuilt() const override;
  void require_other_type_fits(const Module& /*child*/) const override {}
};

struct Sequential::Inner {
  template <std::same_as<Sequential> S>
  Inner(S&& sequential) : module(&sequential) {}  // NOLINT(bugprone-forwarding-reference-overload)
  Sequential* module;
};

/// Numbered modules of one type, for a `forward` to loop over.
template <std::derived_from<Module> M>
class ModuleList : public Module {
 public:
  ModuleList() = default;
  /// `count` modules, each made from the same arguments.
  template <class... Args>
  explicit ModuleList(int64_t count, const Args&... arguments) {
    for (int64_t i = 0; i < count; ++i) append(M(arguments...));
  }

  /// Takes a module over, under the next number, and returns it.
  M& append(M module) { return add(std::to_string(size()), std::move(module)); }
  template <std::derived_from<M> Subclass>
  void append(Subclass module) = delete;  // it would be cut down to an M
  int64_t size() const { return std::ssize(children()); }
  M& operator[](int64_t index) const {
    require(index >= 0 && index < size(), "ModuleList: there is no module {} among {}", index, size());
    return static_cast<M&>(*children()[static_cast<std::size_t>(index)]);
  }

  struct Iterator {
    const ModuleList* list;
    int64_t index;

    M& operator*() const { return (*list)[index]; }
    void operator++() { ++index; }
    bool operator==(const Iterator&) const = default;
  };
  Iterator begin() const { return {this, 0}; }
  Iterator end() const { return {this, size()}; }

 private:
  void require_other_type_fits(const Module& child) const override {
    fail("replace: {} is in a ModuleList, whose modules all have one type", child.path());
  }
  std::unique_ptr<Module> rebuilt() const override {
    auto twin = std::make_unique<ModuleList>();
    twin->adopt_twins(*this);
    return twin;
  }
};

}  // namespace backtape::nn
