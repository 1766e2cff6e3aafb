# Sidekiq on five threads, with its job logger off: `ruby with_sidekiq.rb MODE COUNT`.
# It does what driver.py and probe.py do for the peers in Python.
require "json"
require "sidekiq"

SETTINGS = JSON.parse(ENV.fetch("BENCH"))
ENV["REDIS_URL"] = SETTINGS["url"]
Redis.sadd_returns_boolean = false # or each enqueue prints a deprecation warning
CELLS = [0.0, 0.0, 0.0] # the count, the first time and the last
COUNTING = Mutex.new # since one lost count would leave the trial waiting

def now = Process.clock_gettime(Process::CLOCK_REALTIME)

class Job
  include Sidekiq::Worker

  def perform(body)
    CELLS[2] = now
    CELLS[1] = CELLS[2] if CELLS[1].zero?
    COUNTING.synchronize { CELLS[0] += 1 }
    return unless SETTINGS["work"] == "clock"

    File.write("#{SETTINGS["folder"]}/latencies", "#{CELLS[2] - body}\n", mode: "a")
  end
end

def single(total) = total.times { Job.perform_async(1) }

def bulk(total)
  total.times.each_slice(1000) { Sidekiq::Client.push_bulk("class" => Job, "args" => [[1]] * _1.size) }
end

def trickle(total)
  total.times do |n|
    sleep(0.02 + n % 7 / 1000.0)
    Job.perform_async(now)
  end
end

def worker
  require "sidekiq/cli"
  file = File.open("#{SETTINGS["folder"]}/#{Process.pid}.probe", "wb")
  Thread.new { file.pwrite(CELLS.pack("d*"), 0) while sleep(0.01) }
  Sidekiq.logger.level = Logger::ERROR
  Sidekiq::CLI.instance.parse(["--concurrency", "5", "--environment", "production", "--require", File.expand_path(__FILE__)])
  Sidekiq::CLI.instance.run(boot_app: false)
end

mode, total = ARGV[0], ARGV[1].to_i
if mode == "worker"
  worker
else
  send(mode, 1) if mode == "single" || (mode == "bulk" && SETTINGS["warm"])
  began = now
  send(mode, total)
  puts total / (now - began)
end
