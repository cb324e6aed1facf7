//! The work queue's scripts. Each takes one stream key, then the group and the member.

use std::sync::LazyLock;

/// Lua: a reply of names and values as a table, and the group's part of `XINFO GROUPS`.
const PRELUDE: &str = "
local function named(list)
  local map = {}
  for i = 1, #list, 2 do map[list[i]] = list[i + 1] end
  return map
end
if redis.call('EXISTS', KEYS[1]) == 0 then return {'gone', '0-0', 0} end
local group
for _, list in ipairs(redis.call('XINFO', 'GROUPS', KEYS[1])) do
  if list[2] == ARGV[1] then group = named(list) end
end
local function lost(verdict)
  redis.call('XGROUP', 'CREATECONSUMER', KEYS[1], ARGV[1], 'sea-streamer:lost:' .. verdict)
  return verdict
end
local function move(id, count)
  redis.call('XGROUP', 'SETID', KEYS[1], ARGV[1], id, 'ENTRIESREAD', string.format('%.0f', count))
end";

/// Returns a verdict, the group's last ID delivered, and a count of lost entries or 0. It corrects the
/// group, so that one member reports a loss once. ARGV[3] is the last ID that this member took, or ''.
///
/// `XINFO STREAM` copies the first entry, however large, so it is avoided while those two IDs are there.
pub(super) static STATUS: LazyLock<String> = LazyLock::new(|| format!("{PRELUDE}{JUDGE}"));
const JUDGE: &str = "
local function holds(id) return #redis.call('XRANGE', KEYS[1], id, id) > 0 end
local function padded(id)
  local millis, counter = string.match(id, '(%d+)-(%d+)')
  return string.rep('0', 20 - #millis) .. millis .. string.rep('0', 20 - #counter) .. counter
end
local last, taken = group and group['last-delivered-id'], ARGV[3]
local has_taken = taken == '' or taken == last or holds(taken)
if group and has_taken and holds(last) then return {'sound', last, 0} end

local stream = named(redis.call('XINFO', 'STREAM', KEYS[1]))
local removed, newest = stream['entries-added'] - stream['length'], stream['last-generated-id']
if not group then
  redis.call('XGROUP', 'CREATE', KEYS[1], ARGV[1], '0-0', 'ENTRIESREAD', string.format('%.0f', removed))
  return {lost('ungrouped'), '0-0', 0}
end
if padded(last) > padded(newest) then
  move('0-0', removed)
  return {lost('ahead'), '0-0', 0}
end
local is_empty, deleted = stream['length'] == 0, stream['max-deleted-entry-id']
local first, read = padded(stream['recorded-first-entry-id']), group['entries-read']
if last ~= newest and (is_empty or padded(last) < first) and removed > (read or 0) then
  if not (is_empty and (read or last ~= '0-0') or read and padded(deleted) < first) then
    return {'doubtful', last, 0}
  end
  if is_empty then last = newest end
  move(last, removed)
  return {lost('trimmed'), last, read and deleted == '0-0' and removed - read or 0}
end
if taken ~= '' and not is_empty and padded(taken) >= first and padded(taken) > padded(deleted) and not holds(taken) then
  return {'truncated', last, 0}
end
return {'sound', last, 0}";

/// Follows a read. ARGV[3] is the group's last ID as this member knew it.
///
/// Before Redis 7.4, the count that `XREADGROUP` keeps reaches neither the append-only file nor the
/// replicas, so after a restart all that was read would seem lost once it was trimmed. Setting it does
/// reach them. A count that is wrong already is put right when the group has caught up.
pub(super) static SAVE_COUNT: LazyLock<String> = LazyLock::new(|| format!("{PRELUDE}{SAVE}"));
const SAVE: &str = "
if not group then return end
local last, read = group['last-delivered-id'], group['entries-read']
if group['lag'] ~= 0 and #redis.pcall('XRANGE', KEYS[1], '(' .. last, '+', 'COUNT', 1) == 0 then
  local stream = named(redis.call('XINFO', 'STREAM', KEYS[1]))
  if stream['last-generated-id'] == last then return move(last, stream['entries-added']) end
end
if read and last ~= ARGV[3] then move(last, read) end";

/// Moves the group to the ID in ARGV[4] and the count in ARGV[5], and returns 1, if it is at ARGV[3].
pub(super) static CORRECT: LazyLock<String> = LazyLock::new(|| format!("{PRELUDE}{MOVE_IF_AT}"));
const MOVE_IF_AT: &str = "
if not group or group['last-delivered-id'] ~= ARGV[3] then return 0 end
move(ARGV[4], tonumber(ARGV[5]))
lost('ahead')
return 1";

/// Claims entries that have been idle for ARGV[3] milliseconds, from the ID in ARGV[4] on, up to
/// ARGV[5] of them or ARGV[6] bytes. Returns where to go on or nil, the entries, how many are gone, and
/// each entry's delivery count.
///
/// `XAUTOCLAIM` has no bound in bytes, and also drops removed entries that a live member is working on.
pub(super) const RECOVER: &str = "
local most = ARGV[5] + 200
local idle = redis.pcall('XPENDING', KEYS[1], ARGV[1], 'IDLE', ARGV[3], ARGV[4], '+', most + 1)
if idle.err and not string.find(idle.err, 'NOGROUP') then return idle end
local entries, gone, counts, bytes = {}, 0, {}, 0
local time = redis.call('TIME')
for i, pending in ipairs(idle) do
  if i > most or #entries + gone >= tonumber(ARGV[5]) or bytes > tonumber(ARGV[6]) then
    return {pending[1], entries, gone, counts}
  end
  local due = string.match(pending[2], '^sea%-streamer:due:(%d+)$')
  if not due or tonumber(due) <= time[1] * 1000 + time[2] / 1000 then
    local entry = redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, pending[1])[1]
    if entry then
      entries[#entries + 1] = entry
      counts[#entries] = pending[4] + 1
      for _, part in ipairs(entry[2]) do bytes = bytes + #part end
    else
      gone = gone + 1
      redis.call('XGROUP', 'CREATECONSUMER', KEYS[1], ARGV[1], 'sea-streamer:lost:trimmed')
    end
    if due and #redis.call('XPENDING', KEYS[1], ARGV[1], '-', '+', 1, pending[2]) == 0 then
      redis.call('XGROUP', 'DELCONSUMER', KEYS[1], ARGV[1], pending[2])
    end
  end
end
return {false, entries, gone, counts}";

/// Returns the verdicts that are on record, and with ARGV[3] = 1 removes them.
///
/// A script that passes a loss erases its trace, and its reply may never arrive. So it records the loss as
/// the name of a consumer, which goes when the group goes.
pub(super) const RECORDED_LOSSES: &str = "
local verdicts = {}
for _, consumer in ipairs(redis.pcall('XINFO', 'CONSUMERS', KEYS[1], ARGV[1])) do
  local verdict = string.match(consumer[2], '^sea%-streamer:lost:(.*)')
  verdicts[#verdicts + 1] = verdict
  if verdict and ARGV[3] == '1' then redis.call('XGROUP', 'DELCONSUMER', KEYS[1], ARGV[1], consumer[2]) end
end
return verdicts";

/// Whether another consumer holds an entry up to the ID in ARGV[3].
pub(super) const OTHERS_HOLD: &str = "
for _, holder in ipairs(redis.pcall('XPENDING', KEYS[1], ARGV[1])[4] or {}) do
  if holder[1] ~= ARGV[2] and #redis.call('XPENDING', KEYS[1], ARGV[1], '-', ARGV[3], 1, holder[1]) > 0 then
    return 1
  end
end
return 0";

/// Renews those of the IDs from ARGV[3] on that are still ours.
///
/// `XCLAIM` forgets an entry that has been removed. Left alone, it is either acknowledged or reported.
pub(super) const KEEP: &str = "
for i = 3, #ARGV do
  if #redis.pcall('XPENDING', KEYS[1], ARGV[1], ARGV[i], ARGV[i], 1, ARGV[2]) > 0
    and #redis.call('XRANGE', KEYS[1], ARGV[i], ARGV[i]) > 0 then
    redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, ARGV[i], 'IDLE', 0, 'JUSTID')
  end
end
return 0";

/// Makes those of the IDs from ARGV[3] on that are still ours look abandoned. Returns how many are gone.
pub(super) const GIVE_BACK: &str = "
local gone = 0
for i = 3, #ARGV do
  if #redis.pcall('XPENDING', KEYS[1], ARGV[1], ARGV[i], ARGV[i], 1, ARGV[2]) > 0 then
    gone = gone + 1 - #redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, ARGV[i], 'TIME', 1, 'JUSTID')
  end
end
if gone > 0 then redis.call('XGROUP', 'CREATECONSUMER', KEYS[1], ARGV[1], 'sea-streamer:lost:trimmed') end
return gone";

/// Gives the ID in ARGV[3], if it is still ours, to a consumer whose name says when it is due: ARGV[4]
/// milliseconds from now. An entry has no room for that, because Redis takes no delivery time in the future.
pub(super) const HAND_BACK: &str = "
if #redis.pcall('XPENDING', KEYS[1], ARGV[1], ARGV[3], ARGV[3], 1, ARGV[2]) == 0 then return 0 end
local time = redis.call('TIME')
local due = math.ceil((time[1] * 1000 + time[2] / 1000 + ARGV[4]) / 250) * 250
if #redis.call('XCLAIM', KEYS[1], ARGV[1], string.format('sea-streamer:due:%.0f', due), 0, ARGV[3], 'TIME', 1, 'JUSTID') == 0 then
  redis.call('XGROUP', 'CREATECONSUMER', KEYS[1], ARGV[1], 'sea-streamer:lost:trimmed')
  return 1
end
return 0";

/// Deleting a consumer would discard its pending entries, so one that has any stays. Entries that have
/// been removed are left for another member to report.
pub(super) const LEAVE: &str = "
local from = '-'
while true do
  local held = redis.pcall('XPENDING', KEYS[1], ARGV[1], from, '+', 1000, ARGV[2])
  if held.err then return end
  if #held == 0 then break end
  for _, entry in ipairs(held) do
    if #redis.call('XRANGE', KEYS[1], entry[1], entry[1]) > 0 then
      redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, entry[1], 'TIME', 1, 'JUSTID')
    end
  end
  from = '(' .. held[#held][1]
end
if from == '-' then redis.call('XGROUP', 'DELCONSUMER', KEYS[1], ARGV[1], ARGV[2]) end";
