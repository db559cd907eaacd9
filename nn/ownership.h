#pragma once

// Who holds each parameter and each module. It finds a parameter that was replaced behind an optimizer's back, and
// a layer that its model holds but never registered.

#include <backtape/nn/module.h>

namespace backtape::nn {

using Slots = std::vector<std::weak_ptr<const internal::Slot>>;

/// Whether x is a leaf that requires a gradient, or once did.
bool is_parameter(const Tensor& x);
/// Notes that the slot holds its parameter.
void note_slot(const std::shared_ptr<internal::Slot>& slot);
Slots slots_of(const Tensor& parameter);
/// Notes that an optimizer holds the parameter, and returns its slots.
Slots claim(const Tensor& parameter);
bool is_claimed(const Tensor& parameter);
/// Makes backward throw the message if it reaches the parameter while no optimizer holds it.
void refuse_unless_claimed(const Tensor& parameter, std::string message);

/// Keep the list of modules that have no parent. `birth` numbers them in the order in which they were made.
void add_root(const Module& module, std::uint64_t birth) noexcept;
void remove_root(const Module& module);

/// The modules without a parent that an object holds: as members, or on the heap through a pointer or a vector.
/// One that was born before the object is somebody else's.
std::vector<const Module*> roots_held_by(std::span<const std::byte> object, const Module& owner, std::uint64_t birth);

}  // namespace backtape::nn
