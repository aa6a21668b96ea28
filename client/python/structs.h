// The client's argument and result structs, bound as Python classes with named fields.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>

#include "attnd/client.h"
#include "client/python/arrays.h"

namespace attnd {

// StepArgs with DLPack tensors, which keep their memory alive. Python sets the arrays instead of
// the inherited views.
struct PythonStepArgs : StepArgs {
  std::optional<InputArray> q_array;
  std::optional<InputArray> k_array;
  std::optional<InputArray> v_array;
  std::optional<InputArray> q_rope_array;
  std::optional<InputArray> k_rope_array;
  std::optional<OutputArrays> output_arrays;

  // Returns the inherited fields, with views of the arrays.
  StepArgs ToStepArgs() const;
};

// AttentionArgs with DLPack tensors, in the same way. All arrays but the mask must be set.
struct PythonAttentionArgs : AttentionArgs {
  BatchedInputArray q_array;
  BatchedInputArray k_array;
  BatchedInputArray v_array;
  std::optional<BatchedInputArray> mask_array;
  OutputArrays output_arrays;

  AttentionArgs ToAttentionArgs() const;
};

// Adds a class for each struct to `module`.
void DefineStructs(nanobind::module_& module);

}  // namespace attnd

// Python represents a DataType by its name, such as "bf16".
template <>
struct nanobind::detail::type_caster<attnd::DataType> {
  NB_TYPE_CASTER(attnd::DataType, const_name("str"))

  // NOLINTNEXTLINE(readability-identifier-naming): nanobind requires this name.
  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const char* const name = PyUnicode_AsUTF8(source.ptr());
    if (name == nullptr) {
      PyErr_Clear();
      return false;
    }
    const absl::StatusOr<attnd::DataType> type = attnd::ParseDataType(name);
    if (type.ok()) value = *type;
    return type.ok();
  }

  // NOLINTNEXTLINE(readability-identifier-naming): nanobind requires this name.
  static handle from_cpp(attnd::DataType type, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return PyUnicode_FromString(attnd::GetTypeName(type));
  }
};
