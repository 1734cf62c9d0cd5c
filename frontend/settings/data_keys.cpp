#include "frontend/settings/data_keys.hpp"

#include <set>

#include "frontend/settings/values.hpp"

namespace tenon::keys {
namespace {

constexpr int64_t max_image_side = 1 << 14;
constexpr int64_t max_sample_rate = 768'000;

/// `validation: 0.1` is a share, and anything that is no number is a path.
bool is_share(const Setting& validation) {
  if (validation.kind != Setting::Kind::scalar) return false;
  try {
    validation.as_real();
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::vector<ArraySource> read_sources(const Setting& setting) {
  const bool named = setting.kind == Setting::Kind::map;
  std::vector<ArraySource> sources;
  for (const Setting& entry : named ? setting.items : setting.as_list()) {
    if (!entry) entry.refuse("is empty; expected a path");
    for (const Setting& file : entry.as_list()) sources.push_back({named ? entry.key : "", read_path(file)});
  }
  return sources;
}

const Setting& needed(const Setting& tree, const char* key) {
  if (!tree[key]) tree.refuse(text("needs the key '", key, "'"));
  return tree[key];
}

std::string read_name(const Setting& setting) {
  if (setting && setting.as_string().empty()) setting.refuse("is empty; expected a name");
  return setting.text;
}

Names read_names(const Setting& setting) {
  Names names;
  for (const Setting& item : setting.as_list()) {
    if (!item) setting.refuse("has an empty item; expected names");
    names.push_back(read_name(item));
  }
  if (setting && names.empty()) setting.refuse("is empty; expected at least one name");
  return names;
}

void read_per_channel(const Setting& setting, std::array<double, 3>& values) {
  if (!setting) return;
  const std::vector<Setting> given = setting.as_list();
  if (given.size() != 1 && given.size() != 3) setting.refuse("expected one number, or one for each of 3 channels");
  for (size_t channel = 0; channel < 3; ++channel) {
    values[channel] = given[channel % given.size()].as_real();
    if (!std::isfinite(values[channel])) setting.refuse("expected finite numbers");
  }
}

void read_image_keys(const Setting& tree, ArrayRecipe& recipe) {
  const std::vector<Setting> size = needed(tree, "size").as_list();
  if (size.empty() || size.size() > 2 || !size.front() || !size.back()) tree["size"].refuse("expected [height, width]");
  read_count(size.front(), recipe.height, 1, max_image_side);
  read_count(size.back(), recipe.width, 1, max_image_side);
  read_per_channel(tree["mean"], recipe.mean);
  read_per_channel(tree["std"], recipe.deviation);
  if (std::ranges::min(recipe.deviation) <= 0) tree["std"].refuse("expected numbers above 0");

  const Setting& augment = tree["augment"];
  augment.allow_only({"flip", "crop"});
  read_flag(augment["flip"], recipe.flip);
  read_amount(augment["crop"], recipe.crop);
  if (recipe.crop == 0 || recipe.crop > 1) augment["crop"].refuse("expected a share above 0, and at most 1");
}

Names keys_of(ArrayRecipe::Type type) {
  switch (type) {
    case ArrayRecipe::Type::numbers: return {"columns", "window", "standardize"};
    case ArrayRecipe::Type::classes: return {"names"};
    case ArrayRecipe::Type::tokens: return {"tokenizer", "prompt_column", "max_length", "mask", "lengths"};
    case ArrayRecipe::Type::image: return {"size", "mean", "std", "augment"};
    default: return {"rate", "max_length", "mask", "lengths"};
  }
}

ArrayRecipe read_recipe(const Setting& tree) {
  using Type = ArrayRecipe::Type;
  ArrayRecipe recipe{tree.key, tree.where};
  recipe.type =
      static_cast<Type>(read_choice(needed(tree, "type"), {"numbers", "classes", "tokens", "image", "audio"}));
  Names allowed = keys_of(recipe.type);
  allowed.insert(allowed.end(), {"type", "column", "offset"});
  tree.allow_only(allowed);

  if (tree["columns"] && tree["column"]) tree["column"].refuse("columns is given too; expected one of the two");
  const bool has_many = recipe.type == Type::numbers && !tree["column"];
  recipe.columns = has_many ? read_names(needed(tree, "columns")) : Names{read_name(needed(tree, "column"))};
  read_count(tree["offset"], recipe.offset, 0);
  read_count(tree["window"], recipe.window);
  read_flag(tree["standardize"], recipe.standardize);
  recipe.names = read_names(tree["names"]);
  read_count(tree["max_length"], recipe.max_length);
  recipe.mask = read_name(tree["mask"]);
  recipe.lengths = read_name(tree["lengths"]);
  recipe.prompt_column = read_name(tree["prompt_column"]);
  if (recipe.type == Type::tokens) recipe.tokenizer = read_path(needed(tree, "tokenizer"));
  if (recipe.type == Type::audio) read_count(needed(tree, "rate"), recipe.rate, 1, max_sample_rate);
  if (recipe.type == Type::image) read_image_keys(tree, recipe);
  return recipe;
}

std::vector<ArrayRecipe> read_recipes(const Setting& arrays) {
  std::vector<ArrayRecipe> recipes;
  std::set<std::string> taken;
  for (const Setting& entry : arrays.entries()) {
    if (!entry) continue;
    const ArrayRecipe& recipe = recipes.emplace_back(read_recipe(entry));
    for (const std::string& name : {recipe.name, recipe.mask, recipe.lengths}) {
      if (!name.empty() && !taken.insert(name).second) entry.refuse(text("two arrays would be named '", name, "'"));
    }
  }
  return recipes;
}

char read_delimiter(const Setting& setting) {
  if (!setting) return 0;
  const std::string& given = setting.as_string();
  if (lowercase(given) == "tab" || given == "\\t") return '\t';
  if (given.size() != 1 || given.find_first_of("\"\r\n") == 0) setting.refuse("expected one character, or 'tab'");
  return given[0];
}

}  // namespace

const Names& of_data() {
  static const Names names = {"train",      "validation", "batch_size", "shuffle", "drop_last",
                              "batch_axis", "arrays",     "delimiter",  "decimal", "bucket"};
  return names;
}

DataOptions read_data(const Setting& tree) {
  tree.allow_only(of_data());
  DataOptions data{read_sources(tree["train"])};
  if (const Setting& validation = tree["validation"]; is_share(validation)) {
    read_amount(validation, data.validation_share);
    if (data.validation_share >= 1)
      validation.refuse(text("is ", validation.text, "; expected a share below 1, or a path"));
  } else {
    data.validation = read_sources(validation);
  }
  read_count(tree["batch_size"], data.batch_size);
  read_flag(tree["shuffle"], data.shuffle);
  read_flag(tree["drop_last"], data.drop_last);
  read_flag(tree["bucket"], data.bucket);
  data.batch_axis = tree["batch_axis"];
  data.arrays = read_recipes(tree["arrays"]);
  data.delimiter = read_delimiter(tree["delimiter"]);
  data.decimal = read_choice(tree["decimal"], {".", ","}) == 0 ? '.' : ',';
  return data;
}

void anchor_data_paths(Setting& data, const std::filesystem::path& folder) {
  anchor_paths(find_entry(data, "train"), folder);
  if (Setting* validation = find_entry(data, "validation"); validation != nullptr && !is_share(*validation)) {
    anchor_paths(validation, folder);
  }
  if (Setting* arrays = find_entry(data, "arrays")) {
    for (Setting& recipe : arrays->items) anchor_paths(find_entry(recipe, "tokenizer"), folder);
  }
}

Setting with_prompts_unscored(Setting loss, const DataOptions& data) {
  if (loss.kind == Setting::Kind::list) {
    for (Setting& term : loss.items) term = with_prompts_unscored(std::move(term), data);
  }
  if (loss.kind != Setting::Kind::map || lowercase(loss["type"].text) != "next_token" || loss["scored"]) return loss;
  const auto target = std::ranges::find(data.arrays, loss["target"].text, &ArrayRecipe::name);
  if (target == data.arrays.end() || target->prompt_column.empty()) return loss;
  Setting& scored = loss.items.emplace_back(target->scored());
  scored.key = "scored";
  scored.where = target->where + ".prompt_column";
  return loss;
}

}  // namespace tenon::keys
