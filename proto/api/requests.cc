#include "proto/api/requests.h"

#include <ranges>

namespace attnd {

std::vector<std::string> GetSequenceHandles(const SequenceCall& call) {
  return std::visit(
      []<class Call>(const Call& request) -> std::vector<std::string> {
        if constexpr (requires { request.entries; }) {
          return {std::from_range, request.entries | std::views::transform(&Call::Entry::sequence)};
        } else if constexpr (requires { request.sequences; }) {
          return request.sequences;
        } else {
          return {};
        }
      },
      call);
}

}  // namespace attnd
