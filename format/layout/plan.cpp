#include "format/layout/plan.h"

#include <fmt/ranges.h>

namespace ckpt {

std::string_view role_name(Role role) {
  return role == Role::trainable ? "trainable" : role == Role::frozen ? "frozen" : "state";
}

std::optional<Role> parse_role(std::string_view name) {
  for (const Role role : {Role::trainable, Role::frozen, Role::state}) {
    if (role_name(role) == name) return role;
  }
  return std::nullopt;
}

std::string shape_text(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace ckpt
