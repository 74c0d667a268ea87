-- The wrk script for load.py. It validates every response and prints a summary as JSON.
local plan, follow_up_queue, queue_head, queue_tail = nil, {}, 1, 0
local sent_count, seen_matches = 0, {}
local threads, counter_start = {}, os.time() % 100 * 1e5
-- These variables are global because done() reads them with thread:get().
valid_count, invalid_count, sample = 0, 0, ""

function setup(thread)
  table.insert(threads, thread)
end

local function format_request(template, value)
  local body = template.body and template.body:gsub("VALUE", function() return value end)
  return wrk.format(template.method, template.path, template.headers, body)
end

function init(args)
  plan = dofile(args[1])
  for index, template in ipairs(plan.requests) do
    plan.requests[index] = format_request(template)
  end
end

function request()
  if queue_head <= queue_tail and not (plan.single_use and sent_count < #plan.requests) then
    local follow_up = follow_up_queue[queue_head]
    follow_up_queue[queue_head], queue_head = nil, queue_head + 1
    return follow_up
  end
  if plan.single_use and sent_count >= #plan.requests then
    invalid_count, sample = invalid_count + 1, "the single-use requests are exhausted"
  end
  sent_count = sent_count + 1
  local raw_request = plan.requests[(sent_count - 1) % #plan.requests + 1]
  if not raw_request:find("COUNTER", 1, true) then return raw_request end
  return (raw_request:gsub("COUNTER", string.format("%07d", (counter_start + sent_count) % 1e7)))
end

function response(status, headers, body)
  local location = headers["location"] or headers["Location"]
  local value = plan.follow_up_pattern and (location or body):match(plan.follow_up_pattern)
  if value then
    queue_tail = queue_tail + 1
    follow_up_queue[queue_tail] = format_request(plan.follow_up_request, value)
    if location then return end
  end
  local match = status == plan.expected_status and (location or body):match(plan.expected_pattern)
  if match and not (plan.unique_matches and seen_matches[match]) then
    valid_count, seen_matches[match] = valid_count + 1, true
    if invalid_count == 0 then sample = match end
  else
    invalid_count = invalid_count + 1
    sample = status .. " " .. body:sub(1, 300):gsub("[^%w _.:,-]", "'")
  end
end

function done(summary, latency)
  local thread, errors = threads[1], summary.errors
  local socket_error_count = errors.connect + errors.read + errors.write + errors.timeout
  print(string.format(
    '{"valid_count": %d, "invalid_count": %d, "seconds": %f, "median_ms": %f, "sample": %q}',
    thread:get("valid_count"), thread:get("invalid_count") + socket_error_count,
    summary.duration / 1e6, latency:percentile(50) / 1e3,
    (thread:get("sample"):gsub("[^%w _.:,'-]", "'"))
  ))
end
