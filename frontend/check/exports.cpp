#include "frontend/check/exports.hpp"

#include <link.h>

#include <cstring>
#include <set>

#include "tenon/sdk/error.hpp"
#include "tenon/support/files.hpp"

namespace tenon::checking {

std::optional<std::vector<std::string>> exported_symbols(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  const auto read = [&]<class T>(T entry, uint64_t table, uint64_t index) {
    const uint64_t offset = table + index * sizeof entry;
    require(offset <= mapped.bytes.size() && sizeof entry <= mapped.bytes.size() - offset, "the file is cut short");
    std::memcpy(&entry, mapped.bytes.data() + offset, sizeof entry);
    return entry;
  };
  const std::set<std::string> linkers = {"_init", "_fini", "_edata", "_end", "__bss_start"};
  const auto header = read(ElfW(Ehdr){}, 0, 0);
  for (size_t i = 0; i < header.e_shnum; ++i) {
    const auto section = read(ElfW(Shdr){}, header.e_shoff, i);
    if (section.sh_type != SHT_DYNSYM) continue;
    const uint64_t names = read(ElfW(Shdr){}, header.e_shoff, section.sh_link).sh_offset;
    std::vector<std::string> exported;
    for (size_t k = 0; k < section.sh_size / sizeof(ElfW(Sym)); ++k) {
      const auto symbol = read(ElfW(Sym){}, section.sh_offset, k);
      if (symbol.st_shndx == SHN_UNDEF || symbol.st_shndx == SHN_ABS || ELF64_ST_BIND(symbol.st_info) == STB_LOCAL)
        continue;
      std::string name;
      while (const char next = read(char{}, names + symbol.st_name, name.size())) name += next;
      if (!linkers.contains(name)) exported.push_back(name);
    }
    return exported;
  }
  return std::nullopt;
}

}  // namespace tenon::checking
