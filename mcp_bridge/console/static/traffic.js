// Converts invokers' cumulative counters to rates. In a cluster, each response is from one invoker.

const HISTORY_SECONDS = 300;
// An invoker's sample is discarded as stale after this long.
const MAX_SAMPLE_AGE_SECONDS = 30;

export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Interpolates the `fraction` quantile of a latency histogram. Returns null if it is empty. */
export function computeQuantile(fraction, counts, bounds) {
  let rank = fraction * sum(counts);
  if (!rank) return null;
  for (const [i, upperBound] of bounds.entries()) {
    const lowerBound = bounds[i - 1] ?? 0;
    if (rank <= counts[i]) return lowerBound + ((upperBound - lowerBound) * rank) / counts[i];
    rank -= counts[i];
  }
  return bounds.at(-1);
}

/** Returns the call count, the failure count, and then the latency bucket counts. */
const getCounters = (upstream) => [upstream.calls, upstream.failures, ...upstream.latency_counts];

const sumColumns = (lists) => (lists[0] ?? [0, 0]).map((_, i) => sum(lists.map((list) => list[i])));

export class TrafficHistory {
  points = [];
  invokers = new Map();

  /** `at` is in seconds. */
  add(status, bounds, at) {
    for (const [name, sample] of this.invokers) if (at - sample.at > MAX_SAMPLE_AGE_SECONDS) this.invokers.delete(name);
    const lastSample = this.invokers.get(status.invoker);
    const counts = new Map(status.upstreams.map((upstream) => [upstream.name, getCounters(upstream)]));
    const rates = lastSample && sumColumns([...counts].map(([name, counters]) => {
      const previousCounts = lastSample.counts.get(name);
      // The counters of a new or re-added upstream start at zero.
      const isContinuous = previousCounts && previousCounts[0] <= counters[0];
      return counters.map((value, i) => (value - (isContinuous ? previousCounts[i] : 0)) / (at - lastSample.at));
    }));
    this.invokers.set(status.invoker, { at, counts, rates });
    const invokerRates = [...this.invokers.values()].map((sample) => sample.rates).filter(Boolean);
    if (invokerRates.length) {
      const [calls, failures, ...buckets] = sumColumns(invokerRates);
      const [p50, p95] = [0.5, 0.95].map((fraction) => computeQuantile(fraction, buckets, bounds));
      this.points.push({ at, calls, failures, p50, p95 });
    } else if (this.points.length) {
      this.points.push({ at });
    }
    this.points = this.points.filter((point) => at - point.at <= HISTORY_SECONDS);
  }
}
