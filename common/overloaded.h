// Combines lambdas into one visitor for std::visit.
#pragma once

namespace attnd {

template <class... Functions>
struct Overloaded : Functions... {  // NOLINT(misc-multiple-inheritance): each base is a lambda.
  using Functions::operator()...;
};

}  // namespace attnd
