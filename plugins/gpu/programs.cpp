#include "plugins/gpu/programs.hpp"

#include <algorithm>

namespace tenon::gpu {
namespace {

struct File {
  std::string_view name;
  std::string_view content;
};

constexpr File files[] = {
#include "kernel_files.inc"
};

std::string_view content_of(std::string_view name) {
  return std::find_if(std::begin(files), std::end(files), [&](const File& file) { return file.name == name; })->content;
}

Parameter parse_parameter(std::string_view declaration) {
  using Kind = Parameter::Kind;
  declaration.remove_prefix(declaration.find_first_not_of(" \n"));
  const std::string name(declaration.substr(declaration.rfind(' ') + 1));
  if (declaration.starts_with("GLOBAL Fault*")) return {Kind::fault, name};
  if (declaration.starts_with("GLOBAL ")) return {Kind::pointer, name};
  if (declaration.starts_with("UNIFORM ")) return {Kind::structure, name};
  if (declaration.starts_with("int ")) return {Kind::int32, name};
  if (declaration.starts_with("long ")) return {Kind::int64, name};
  require(declaration.starts_with("double "), "a kernel cannot take the parameter '", declaration, "'");
  return {Kind::float64, name};
}

std::vector<KernelSource> parse_kernels() {
  constexpr std::string_view marker = "\nKERNEL ";
  std::vector<KernelSource> found;
  for (const auto& [file, content] : files) {
    for (size_t at = content.find(marker); at != std::string_view::npos; at = content.find(marker, at)) {
      const size_t name = at + marker.size();
      at = content.find('(', name);
      KernelSource kernel{std::string(content.substr(name, at - name)), file, {}, content.find(')', at)};
      while (at < kernel.parameters_end) {
        const size_t start = at + 1;
        at = content.find_first_of(",)", start);
        kernel.parameters.push_back(parse_parameter(content.substr(start, at - start)));
      }
      found.push_back(std::move(kernel));
    }
  }
  return found;
}

std::string with_offsets(std::string_view file) {
  std::string content(content_of(file));
  const std::vector<KernelSource>& kernels = kernel_sources();
  // From the back, so that the earlier places stay where they are.
  for (auto kernel = kernels.rbegin(); kernel != kernels.rend(); ++kernel) {
    if (kernel->file != file) continue;
    std::string offsets;
    std::string additions;
    for (const auto& [kind, name] : kernel->parameters) {
      if (kind != Parameter::Kind::pointer) continue;
      offsets += text(", long ", name, "_offset");
      additions += text(" ", name, " = (GLOBAL void*)((GLOBAL char*)", name, " + ", name, "_offset);");
    }
    content.insert(content.find('{', kernel->parameters_end) + 1, additions);
    content.insert(kernel->parameters_end, offsets);
  }
  return content;
}

}  // namespace

const std::vector<KernelSource>& kernel_sources() {
  static const std::vector<KernelSource> kernels = parse_kernels();
  return kernels;
}

std::string program_source(std::string_view file, DType type, Dialect dialect) {
  const char* spelling = type == DType::int64 ? "long" : type == DType::float64 ? "double" : "float";
  std::string source = text("#define T ", spelling, "\n#define T_IS_INTEGER ", type == DType::int64, "\n");
  for (const char* header : {"dialect.h", "shared.h", "prelude.h"}) source += content_of(header);
  source += text("#line 1 \"", file, "\"\n");
  return source.append(dialect == Dialect::opencl ? with_offsets(file) : std::string(content_of(file)));
}

}  // namespace tenon::gpu
