#pragma once

#include "benchmarks/workloads/training.h"

namespace workloads {

/// Predator and prey by Runge–Kutta steps, from four rates: both populations after each step.
bt::Tensor orbit(const bt::Tensor& rates, int steps);
bt::Tensor orbit_loss(const bt::Tensor& rates, int steps);
bt::Tensor usual_rates();

/// The energy of a damped, driven pendulum after 1,000 steps, from its four constants.
bt::Tensor pendulum(const bt::Tensor& constants);
/// The spread of bodies after 20 leapfrog steps under gravity, from their places.
bt::Tensor n_body(const bt::Tensor& places);
/// −log likelihood of 100 measurements under a Kalman filter, from its transition matrix.
bt::Tensor kalman(const bt::Tensor& transition);

}  // namespace workloads
