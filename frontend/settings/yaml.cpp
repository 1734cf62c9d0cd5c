#include "frontend/settings/yaml.hpp"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <sstream>
#include <utility>

namespace tenon {
namespace {

// Both are far above real use. Aliases can make a few lines stand for terabytes, or for any depth.
constexpr size_t max_depth = 32;
constexpr size_t max_expanded_bytes = size_t{64} << 20;

class TreeBuilder : public YAML::EventHandler {
 public:
  TreeBuilder(std::string origin, std::string key_path) : origin_(std::move(origin)), root_path_(std::move(key_path)) {}

  std::string place(int line, const std::string& path = "") const {
    const std::string file = root_path_.empty() ? text(origin_, ":", line + 1) : origin_;
    return path.empty() ? file : text(file, ": ", path);
  }
  Setting take() { return std::move(root_); }

  void OnDocumentStart(const YAML::Mark&) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add({}, mark.line, anchor); }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    check_tag(mark, tag);
    add(value, mark.line, anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    require(found != anchors_.end(), place(mark.line), ": an alias refers to the value that holds it");
    charge(found->second, mark.line, open_.size());
    add(found->second, mark.line, YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open(Setting::Kind::list, mark, tag, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open(Setting::Kind::map, mark, tag, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Collection {
    Setting value;
    std::string path;
    int line = 0;
    YAML::anchor_t anchor = YAML::NullAnchor;
    std::optional<std::string> key;  ///< that waits for its value
    int key_line = 0;
    std::set<std::string> keys;
    std::vector<Setting> merged;  ///< the entries that `<<` brings
  };

  void check_tag(const YAML::Mark& mark, const std::string& tag) const {
    require(tag.size() < 2 || tag.starts_with("tag:yaml.org"), place(mark.line), ": the tag ", tag,
            " is not supported");
  }

  void charge(size_t bytes, int line) {
    expanded_bytes_ += bytes;
    if (expanded_bytes_ <= max_expanded_bytes) return;
    fail(place(line), ": the values and their aliases expand to more than the limit of ", max_expanded_bytes >> 20,
         " MiB");
  }

  void charge(const Setting& copied, int line, size_t depth) {
    charge(sizeof copied + copied.key.size() + copied.where.size() + copied.text.size(), line);
    require(depth < max_depth, place(line), ": values are nested deeper than the limit of ", max_depth);
    for (const Setting& item : copied.items) charge(item, line, depth + 1);
  }

  std::string next_path() const {
    if (open_.empty()) return root_path_;
    const Collection& parent = open_.back();
    if (!parent.key) return text(parent.path, "[", parent.value.items.size(), "]");
    return parent.path.empty() ? *parent.key : text(parent.path, ".", *parent.key);
  }

  void open(Setting::Kind kind, const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor) {
    check_tag(mark, tag);
    Collection collection{.path = next_path(), .line = mark.line, .anchor = anchor};
    collection.value.kind = kind;
    charge(collection.value, mark.line, open_.size());
    open_.push_back(std::move(collection));
  }

  void close() {
    Collection done = std::move(open_.back());
    open_.pop_back();
    for (Setting& entry : done.merged) {
      if (done.keys.insert(entry.key).second) done.value.items.push_back(std::move(entry));
    }
    add(std::move(done.value), done.line, done.anchor);
  }

  void add(Setting value, int line, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = value;
    if (open_.empty()) {
      if (!value) return;
      require(!root_, place(line), ": a second document starts here; expected one");
      root_ = std::move(value);
      root_.where = root_path_.empty() ? origin_ : place(line, root_path_);
      return;
    }
    Collection& parent = open_.back();
    charge(sizeof value + parent.path.size(), line);  // each value's place repeats the keys above it
    if (parent.value.kind == Setting::Kind::list) {
      value.where = place(line, next_path());
      parent.value.items.push_back(std::move(value));
    } else if (!parent.key) {
      require(value.kind == Setting::Kind::scalar, place(line, parent.path), ": a key must be a name");
      parent.key = value.text;
      parent.key_line = line;
    } else {
      add_entry(parent, std::move(value));
    }
  }

  void add_entry(Collection& parent, Setting value) {
    value.where = place(parent.key_line, next_path());
    value.key = *std::exchange(parent.key, std::nullopt);
    if (value.key == "<<") {
      for (const Setting& map : value.kind == Setting::Kind::list ? value.items : std::vector{value}) {
        parent.merged.insert(parent.merged.end(), map.entries().begin(), map.entries().end());
      }
      return;
    }
    if (!parent.keys.insert(value.key).second) value.refuse("duplicate key; it is already given above");
    parent.value.items.push_back(std::move(value));
  }

  std::string origin_;
  std::string root_path_;
  Setting root_;
  std::vector<Collection> open_;
  std::map<YAML::anchor_t, Setting> anchors_;
  size_t expanded_bytes_ = 0;
};

/// Refuses blanks that look like spaces, which yaml-cpp reports as one of several other faults.
void refuse_false_spaces(std::string_view yaml, const TreeBuilder& builder) {
  std::istringstream lines{std::string(yaml)};
  std::string line;
  for (int number = 0; std::getline(lines, line); ++number) {
    const size_t first = line.find_first_not_of(" \t\r");
    if (first == std::string::npos || line[first] == '#') continue;
    require(line.find('\t') > first, builder.place(number), ": a tab indents this line; use spaces");
    require(line.find("\u00a0") >= line.find('#'), builder.place(number),
            ": this line has a no-break space, as text copied from a web page may; use plain spaces");
  }
}

}  // namespace

Setting parse_yaml(std::string_view yaml, const std::string& origin, const std::string& key_path) {
  TreeBuilder builder(origin, key_path);
  std::string lines(yaml);
  // YAML lets a carriage return alone end a line, and yaml-cpp does not.
  if (lines.find('\n') == std::string::npos) std::ranges::replace(lines, '\r', '\n');
  std::istringstream stream(lines);
  try {
    YAML::Parser parser(stream);
    // On a stray comma the parser gives empty documents without end.
    for (size_t documents = 0; parser.HandleNextDocument(builder); ++documents) {
      require(documents < max_depth, origin, ": not valid YAML; expected one document");
    }
  } catch (const YAML::Exception& error) {
    refuse_false_spaces(lines, builder);
    const bool is_alias = error.msg.find("alias") != std::string::npos || error.msg.find("anchor") != std::string::npos;
    fail(builder.place(error.mark.line, key_path), ": not valid YAML: ", error.msg,
         is_alias ? "; a pattern that starts with * needs quotes" : "");
  }
  return builder.take();
}

}  // namespace tenon
