// Encodes and decodes the requests that operate on block pools, and their replies.
#include "common/overloaded.h"
#include "proto/codec/codec.h"

namespace attnd {
namespace {

void EncodePoolLayout(const BlockPoolLayout& layout, v1::BlockPoolLayout& message) {
  message.set_model(layout.model);
  for (const BlockGroup& group : layout.groups) {
    v1::BlockGroup& encoded = *message.add_groups();
    encoded.mutable_layers()->Add(group.layers.begin(), group.layers.end());
    encoded.set_block_tokens(group.block_tokens);
  }
}

BlockPoolLayout DecodePoolLayout(const v1::BlockPoolLayout& message) {
  BlockPoolLayout layout{.model = message.model()};
  for (const v1::BlockGroup& group : message.groups())
    layout.groups.push_back({{group.layers().begin(), group.layers().end()}, group.block_tokens()});
  return layout;
}

}  // namespace

void Encode(const BlockPoolCall& call, v1::StreamRequest& message) {
  const auto encode_count = [&](const GetMaxBlockCountCall& count) {
    EncodePoolLayout(count.layout, *message.mutable_max_block_count());
  };
  const auto encode_reserve = [&](const ReserveBlockPoolCall& reserve) {
    v1::ReserveBlockPoolRequest& request = *message.mutable_reserve_block_pool();
    EncodePoolLayout(reserve.layout, *request.mutable_layout());
    request.set_block_count(reserve.block_count);
    request.set_request_id(reserve.request_id);
  };
  const auto encode_copy = [&](const CopySlotsCall& copy) {
    v1::CopySlotsRequest& request = *message.mutable_copy_slots();
    request.set_pool(copy.pool);
    request.set_group(copy.group);
    request.mutable_source_slots()->Add(copy.source_slots.begin(), copy.source_slots.end());
    request.mutable_destination_slots()->Add(copy.destination_slots.begin(),
                                             copy.destination_slots.end());
  };
  std::visit(Overloaded{encode_count, encode_reserve, encode_copy}, call);
}

GetMaxBlockCountCall Decode(const v1::BlockPoolLayout& request) {
  return {DecodePoolLayout(request)};
}

ReserveBlockPoolCall Decode(const v1::ReserveBlockPoolRequest& request) {
  return {DecodePoolLayout(request.layout()), request.block_count(), request.request_id()};
}

CopySlotsCall Decode(const v1::CopySlotsRequest& request) {
  return {request.pool(),
          request.group(),
          {request.source_slots().begin(), request.source_slots().end()},
          {request.destination_slots().begin(), request.destination_slots().end()}};
}

std::optional<BlockPoolCall> DecodeBlockPoolCall(const v1::StreamRequest& request) {
  if (request.has_max_block_count()) return Decode(request.max_block_count());
  if (request.has_reserve_block_pool()) return Decode(request.reserve_block_pool());
  if (request.has_copy_slots()) return Decode(request.copy_slots());
  return std::nullopt;
}

void Encode(const BlockPoolInfo& info, v1::BlockPoolResponse& message) {
  message.set_handle(info.handle);
  message.set_block_count(info.block_count);
  message.set_block_bytes(info.block_bytes);
}

BlockPoolInfo Decode(const v1::BlockPoolResponse& response) {
  return {response.handle(), response.block_count(), response.block_bytes()};
}

// A plan's values are uint32 in the message, which the request parser charges least for. Negative
// values wrap, and wrap back when they are decoded.
void Encode(const PoolStep& step, v1::PoolStep& message) {
  message.set_handle(step.handle);
  message.set_plan_id(step.plan_id);
  if (step.first_token) message.set_first_token(*step.first_token);
  if (step.plan == nullptr) return;
  const auto& [group, context_lengths, query_counts, block_ids] = *step.plan;
  v1::BlockPlan& encoded = *message.mutable_plan();
  encoded.set_group(group);
  encoded.mutable_context_lengths()->Add(context_lengths.begin(), context_lengths.end());
  encoded.mutable_query_counts()->Add(query_counts.begin(), query_counts.end());
  encoded.mutable_block_ids()->Add(block_ids.begin(), block_ids.end());
}

PoolStep Decode(const v1::PoolStep& step) {
  PoolStep decoded{.handle = step.handle(), .plan_id = step.plan_id()};
  if (step.has_first_token()) decoded.first_token = step.first_token();
  if (!step.has_plan()) return decoded;
  const v1::BlockPlan& plan = step.plan();
  decoded.plan = std::make_shared<const BlockPlan>(
      BlockPlan{plan.group(),
                {plan.context_lengths().begin(), plan.context_lengths().end()},
                {plan.query_counts().begin(), plan.query_counts().end()},
                {plan.block_ids().begin(), plan.block_ids().end()}});
  return decoded;
}

}  // namespace attnd
