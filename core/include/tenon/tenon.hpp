// All that a program which runs or trains models includes. Bad input throws tenon::Error.
#pragma once

#include "tenon/builder.hpp"
#include "tenon/inspect.hpp"
#include "tenon/model.hpp"
#include "tenon/packs.hpp"
#include "tenon/profile.hpp"
#include "tenon/session.hpp"
#include "tenon/tensor.hpp"
#include "tenon/training.hpp"
