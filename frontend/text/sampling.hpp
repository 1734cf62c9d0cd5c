// Choosing the next token.
#pragma once

#include "tenon/generator.hpp"

namespace tenon::language {

void check_sampling(const GenerationOptions& options);

/// The same numbers give the same token with any standard library.
int64_t choose_token(std::span<const float> logits, const GenerationOptions& options, std::mt19937_64& random);

}  // namespace tenon::language
