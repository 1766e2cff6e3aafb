-- Forget some of the ended jobs and notes whose time is up. Returns whether more may be left.
local function forget()
  return math.max(#sweep(SUCCEEDED, JOBS), #sweep(CANCELLED, JOBS), #sweep(NOTES_EXPIRY, NOTES))
    == SWEEP_STEP
end
