//! The work queue's scripts. Each takes one stream key, then the group and the member.

/// Returns nil if the stream is gone. Otherwise: the last ID delivered; how many entries were trimmed
/// before anybody read them, or nil if the group was gone; and, if some may have been but counts are
/// inexact, the first ID kept. It corrects the group, so that one member reports a loss once.
pub(super) const STATUS: &str = "
local function named(list)
  local map = {}
  for i = 1, #list, 2 do map[list[i]] = list[i + 1] end
  return map
end
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
local stream = named(redis.call('XINFO', 'STREAM', KEYS[1]))
local removed = stream['entries-added'] - stream['length']
local count = string.format('%.0f', removed)
for _, list in ipairs(redis.call('XINFO', 'GROUPS', KEYS[1])) do
  local group = named(list)
  if group['name'] == ARGV[1] then
    local last, lost = group['last-delivered-id'], removed - (group['entries-read'] or 0)
    if lost <= 0 then return {last, 0, false} end
    if not group['entries-read'] or stream['max-deleted-entry-id'] ~= '0-0' then
      return {last, 0, stream['length'] > 0 and stream['recorded-first-entry-id'] or stream['last-generated-id']}
    end
    if stream['length'] == 0 then last = stream['last-generated-id'] end
    redis.call('XGROUP', 'SETID', KEYS[1], ARGV[1], last, 'ENTRIESREAD', count)
    return {last, lost, false}
  end
end
redis.call('XGROUP', 'CREATE', KEYS[1], ARGV[1], '0-0', 'ENTRIESREAD', count)
return {'0-0', false, false}";

/// Whether another consumer holds an entry up to the ID in ARGV[3].
pub(super) const OTHERS_HOLD: &str = "
for _, holder in ipairs(redis.pcall('XPENDING', KEYS[1], ARGV[1])[4] or {}) do
  if holder[1] ~= ARGV[2] and #redis.call('XPENDING', KEYS[1], ARGV[1], '-', ARGV[3], 1, holder[1]) > 0 then
    return 1
  end
end
return 0";

/// Sets the idle time of those IDs that are still ours. ARGV[3] and ARGV[4] are XCLAIM's option.
pub(super) const TOUCH: &str = "
for i = 5, #ARGV do
  if #redis.pcall('XPENDING', KEYS[1], ARGV[1], ARGV[i], ARGV[i], 1, ARGV[2]) > 0 then
    redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, ARGV[i], ARGV[3], ARGV[4], 'JUSTID')
  end
end";
pub(super) const KEEP: (&str, u32) = ("IDLE", 0);
pub(super) const GIVE_BACK: (&str, u32) = ("TIME", 1);

/// Deleting a consumer would discard its pending entries, so one that has any stays.
pub(super) const LEAVE: &str = "
local from = '-'
while true do
  local held = redis.pcall('XPENDING', KEYS[1], ARGV[1], from, '+', 1000, ARGV[2])
  if held.err then return end
  if #held == 0 then break end
  for _, entry in ipairs(held) do
    redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, entry[1], 'TIME', 1, 'JUSTID')
  end
  from = '(' .. held[#held][1]
end
if from == '-' then redis.call('XGROUP', 'DELCONSUMER', KEYS[1], ARGV[1], ARGV[2]) end";
