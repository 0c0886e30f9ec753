-- Performs every write of records or state. It is idempotent.
--
-- KEYS[1..3] are the partition's hash, the high-water marks and the changes set. ARGV[1] is a MessagePack array of
-- the stage, the fencing token ('' for a writer with no partition), its sequence number, the run ID, and the name
-- and generation of each batch.
--
-- Stage 'admit' precedes the records that a transaction appends directly. The remaining KEYS are their histories,
-- then a temporary key for each.
-- Stage 'finish' writes each batch's last record, and everything else.
--   ARGV[1] continues with, for each batch, that record's time, whether the batch went through 'admit' and whether
--   it has an auxiliary value; then the history length ('0' for unlimited) and the hash fields to delete.
--   KEYS: each batch's history; the temporary key of each batch that went through 'admit'; each batch's latest-record
--   key and auxiliary key, if any; the plain keys to set.
--   ARGV: a value for each of those keys after the temporary ones; the name and value of each hash field to set.
local FENCED, DONE, AUXILIARY_SKIPPED = 0, 1, 2
local partition_key, marks_key, changes_key = KEYS[1], KEYS[2], KEYS[3]
local stage, fencing_token, sequence_number, run_id, names, generations, times, was_admitted, has_auxiliary,
  history_length, deleted_fields = unpack(cmsgpack.unpack(ARGV[1]))
local histories = {unpack(KEYS, 4, 3 + #names)}

-- An owner numbers its writes. A sequence number already seen is a retry, and a gap means that Redis lost a write.
local rejection
if fencing_token ~= '' then
  local stored = redis.call('HMGET', partition_key, 'owner', 'step')
  if stored[1] ~= fencing_token or tonumber(stored[2]) < sequence_number - 1 then
    rejection = FENCED
  elseif tonumber(stored[2]) >= sequence_number then
    rejection = AUXILIARY_SKIPPED
  end
end

-- Clear each history whose run ID or generation changes. `latest_times` holds the time of each name's latest record, or
-- nil if its batch is rejected.
local latest_times = {}
for batch, mark in ipairs(not rejection and names[1] and redis.call('HMGET', marks_key, unpack(names)) or {}) do
  -- Release 0.1.0 appended a settings fingerprint to the run ID. It is ignored, so a history survives an upgrade.
  local stored_run_id, stored_generation, latest_time = string.match(mark or '', '^([^ /]+)%S* (%d+) (%d+)$')
  if stored_run_id ~= run_id or tonumber(generations[batch]) >= tonumber(stored_generation) then
    latest_times[batch] = latest_time or '0'
    if stored_run_id ~= run_id or stored_generation ~= generations[batch] then
      redis.call('UNLINK', histories[batch])
    end
  end
end

-- A call from Lua costs more than most commands, so pairs are collected for one call per command.
local new_marks, new_values, new_changes = {}, {}, {}
local function append_pair(list, first, second)
  local size = #list
  list[size + 1], list[size + 2] = first, second
end
local function append_mark(batch)
  append_pair(new_marks, names[batch], run_id .. ' ' .. generations[batch] .. ' ' .. latest_times[batch])
end

-- A transaction cannot be aborted, so the history of a rejected batch is renamed until the transaction ends. RENAME
-- fails harmlessly if there is no history.
local key_index = 4 + #names
for batch, history in ipairs(histories) do
  if stage == 'admit' then
    if latest_times[batch] then append_mark(batch) else redis.pcall('RENAME', history, KEYS[key_index]) end
    key_index = key_index + 1
  elseif was_admitted[batch] then
    if not latest_times[batch] then
      redis.call('UNLINK', history)
      redis.pcall('RENAME', KEYS[key_index], history)
    end
    key_index = key_index + 1
  end
end
if new_marks[1] then redis.call('HSET', marks_key, unpack(new_marks)) end
if rejection or stage == 'admit' then return rejection or DONE end

local change_score
local function compute_change_score()
  local now = redis.call('TIME')
  local newest = redis.call('ZRANGE', changes_key, -1, -1, 'WITHSCORES')[2] or 0
  return string.format('%.0f', math.max(now[1] * 1000000 + now[2], newest + 1))
end

-- Entry IDs are bar end times, so Redis itself rejects a record that the history contains or has trimmed.
local append_error
local function append_to_history(history, time, record)
  local reply
  if history_length == '0' then
    reply = redis.pcall('XADD', history, time, 'json', record)
  else
    reply = redis.pcall('XADD', history, 'MAXLEN', history_length, time, 'json', record)
  end
  if type(reply) == 'string' then return true end
  if not string.find(reply.err, 'equal or smaller', 1, true) then append_error = reply end
  return false
end

-- Appends the record, updates the latest record if it is not older, and returns whether it is the latest.
local function publish_record(batch, latest_key, record)
  local is_latest = tonumber(times[batch]) >= tonumber(latest_times[batch]) or redis.call('EXISTS', latest_key) == 0
  if not append_to_history(histories[batch], times[batch], record) then return is_latest end
  if is_latest then
    latest_times[batch], change_score = times[batch], change_score or compute_change_score()
    append_pair(new_values, latest_key, record)
    append_pair(new_changes, change_score, names[batch])
  end
  append_mark(batch)
  return is_latest
end

local status, value_index = DONE, 2
for batch = 1, #names do
  local is_latest = latest_times[batch] and publish_record(batch, KEYS[key_index], ARGV[value_index])
  key_index, value_index = key_index + 1, value_index + 1
  if has_auxiliary[batch] then
    if is_latest then append_pair(new_values, KEYS[key_index], ARGV[value_index]) else status = AUXILIARY_SKIPPED end
    key_index, value_index = key_index + 1, value_index + 1
  end
end
if new_values[1] then redis.call('MSET', unpack(new_values)) end
if new_changes[1] then redis.call('ZADD', changes_key, unpack(new_changes)) end
if new_marks[1] then redis.call('HSET', marks_key, unpack(new_marks)) end
if append_error then return append_error end

for index = key_index, #KEYS do
  if ARGV[value_index] == '' then
    redis.call('DEL', KEYS[index])
  else
    redis.call('SET', KEYS[index], ARGV[value_index])
  end
  value_index = value_index + 1
end

-- The partition's hash is written last, because Redis does not roll back a script that fails.
for _, field in ipairs(deleted_fields) do redis.call('HDEL', partition_key, field) end
if fencing_token ~= '' then
  redis.call('HSET', partition_key, 'step', sequence_number, unpack(ARGV, value_index))
end
return status
