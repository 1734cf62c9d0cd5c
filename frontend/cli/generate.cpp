// tenon generate
#include <chrono>
#include <cstdio>
#include <iostream>
#include <iterator>

#include "frontend/cli/commands.hpp"
#include "tenon/generator.hpp"

namespace tenon::cli {
namespace {

void write_at_once(const std::string& piece) {
  const bool is_written = std::fwrite(piece.data(), 1, piece.size(), stdout) == piece.size();
  require(is_written && std::fflush(stdout) == 0, "cannot write the text to stdout");
}

void print_rate(const char* what, size_t tokens, std::chrono::duration<double> time) {
  if (tokens == 0) return;
  std::fprintf(stderr, "%s: %zu tokens, %.1f a second\n", what, tokens, static_cast<double>(tokens) / time.count());
}

}  // namespace

int generate_command(const Arguments& arguments) {
  const SessionFile settings = load_settings(arguments);
  const auto adapter = arguments.adapter.empty() ? settings.adapter : std::filesystem::path(arguments.adapter);
  const Generator generator(arguments.folder, settings.options, arguments.decoder, adapter);
  const bool reads_stdin = arguments.prompt == "-";
  const std::string prompt = reads_stdin ? std::string(std::istreambuf_iterator<char>(std::cin), {}) : arguments.prompt;
  const Tokens tokens = generator.tokenizer().encode(prompt);
  GenerationOptions options{.max_tokens = arguments.max_tokens, .top_k = arguments.top_k, .top_p = arguments.top_p};
  options.temperature = arguments.temperature;
  options.seed = arguments.seed;
  Generation generation = generator.generate(tokens, options);

  const auto start = std::chrono::steady_clock::now();
  auto first = start;
  auto last = start;
  for (size_t count = 1; const std::optional<std::string> piece = generation.next(); ++count) {
    if (count == generation.tokens().size()) last = std::chrono::steady_clock::now();
    if (count == 1) first = last;
    write_at_once(*piece);
  }
  write_at_once("\n");
  if (generation.tokens().empty()) return 0;
  print_rate("prompt", tokens.size(), first - start);
  print_rate("then", generation.tokens().size() - 1, last - first);
  return 0;
}

}  // namespace tenon::cli
