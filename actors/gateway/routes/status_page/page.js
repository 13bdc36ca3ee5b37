// Whatever comes from the server enters the page as a text node, never as markup.

const POLL_MS = 2000;
const RATE_SECONDS = 10; // that rates are taken over
const LATENCY_SECONDS = 60;
const KEPT = 90; // readings, for the small charts

const readings = []; // oldest first: {at, status, samples, tiles}
const byId = (id) => document.getElementById(id);

function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const total = (numbers) => numbers.reduce((a, b) => a + b, 0);
const known = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const count = known((n) => n.toLocaleString("en", { maximumFractionDigits: n < 10 ? 1 : 0 }));
const share = known((n) => `${Math.round(100 * n)}%`);
const duration = known((s) => (s < 1 ? `${count(1000 * s)} ms` : `${count(s)} s`));
const bytes = known((n) => (n < 2 ** 30 ? `${count(n / 2 ** 20)} MiB` : `${count(n / 2 ** 30)} GiB`));
const chips = (names) => names.map((name) => el("span.chip", name));

function table(heads, rows) {
  return el("div.scroll", el("table", el("tr", heads.map((head) => el("th", head))), rows));
}
const row = (...cells) => el("tr", cells.map((cell) => el("td", cell)));

// Readings

function parseMetrics(text) {
  const samples = new Map();
  for (const [, name, labels, value] of text.matchAll(/^([\w:]+)\{([^\n]*)\} (\S+)$/gm)) {
    if (name === "shoal_expert_tokens_total") continue;
    const sample = { value: Number(value) };
    for (const [, key, escaped] of labels.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/gs)) {
      sample[key] = escaped.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));
    }
    samples.set(name, samples.get(name) ?? []).get(name).push(sample);
  }
  return samples;
}

function select(reading, name, labels) {
  const matches = (sample) => Object.entries(labels).every(([key, value]) => sample[key] === value);
  return (reading.samples.get(name) ?? []).filter(matches);
}
const sum = (reading, name, labels) => total(select(reading, name, labels).map((sample) => sample.value));
const ago = (seconds) => readings.find((reading) => reading.at >= readings.at(-1).at - seconds);

function rise(name, labels, seconds) {
  return Math.max(0, sum(readings.at(-1), name, labels) - sum(ago(seconds), name, labels));
}
const rate = (name, labels) => rise(name, labels, RATE_SECONDS) / (readings.at(-1).at - ago(RATE_SECONDS).at);

// As Prometheus estimates it: linearly, within the bucket that it falls in.
function quantile(q, histogram, labels) {
  const name = `${histogram}_bucket`;
  const rank = q * rise(`${histogram}_count`, labels, LATENCY_SECONDS);
  let [low, below] = [0, 0];
  for (const { le } of rank ? select(readings.at(-1), name, labels) : []) {
    const within = rise(name, { ...labels, le }, LATENCY_SECONDS);
    if (within >= rank) return le === "+Inf" ? low : low + ((Number(le) - low) * (rank - below)) / (within - below);
    [low, below] = [Number(le), within];
  }
  return NaN;
}

// Parts of the page

function chart(values) {
  const canvas = Object.assign(el("canvas"), { width: 320, height: 52 });
  const pen = Object.assign(canvas.getContext("2d"), { strokeStyle: "#2b93c2", lineWidth: 3, lineJoin: "round" });
  const points = values.filter(Number.isFinite);
  const top = Math.max(...points) || 1;
  points.forEach((value, i) => pen.lineTo((320 * i) / Math.max(points.length - 1, 1), 49 - (46 * value) / top));
  pen.stroke();
  return canvas;
}

function tiles(model) {
  const own = { model_name: model.name };
  const recent = (name) => rise(name, own, LATENCY_SECONDS);
  const figures = [
    ["Output tokens a second", count, rate("vllm:generation_tokens_total", own)],
    ["Running", count, total(model.replicas.map((replica) => replica.running))],
    ["Waiting", count, model.queued + total(model.replicas.map((replica) => replica.waiting))],
    ["First token, p95", duration, quantile(0.95, "vllm:time_to_first_token_seconds", own)],
    ["Between tokens, p95", duration, quantile(0.95, "vllm:inter_token_latency_seconds", own)],
    ["Prompt tokens cached", share, recent("vllm:prefix_cache_hits_total") / recent("vllm:prefix_cache_queries_total")],
  ];
  readings.at(-1).tiles.set(model.name, figures.map((figure) => figure[2]));
  const past = (i) => readings.map((reading) => reading.tiles.get(model.name)?.[i]);
  return el("div.tiles", figures.map(([name, format, value], i) =>
    el("div.tile", el("span.faint", name), el("b", format(value)), chart(past(i)))));
}

function replicaRow(replica, before) {
  const done = (what) => replica.work[what] - (before.get(replica.id)?.work[what] ?? NaN);
  return row(
    replica.id,
    el(`span.${replica.state}`, replica.state, replica.outdated && ", outdated"),
    replica.role,
    replica.pids.length,
    replica.running,
    replica.waiting,
    [Object.assign(el("meter"), { value: replica.kv_usage }), share(replica.kv_usage)],
    duration(done("seconds") / done("steps")),
    replica.weight_version,
    chips(replica.adapters),
  );
}

function replicasByNode(model, nodes) {
  const earlier = ago(RATE_SECONDS).status.models.flatMap((one) => one.replicas);
  const before = new Map(earlier.map((replica) => [replica.id, replica]));
  const homes = new Map(nodes.map((node) => [node.id, { ...node, replicas: [] }]));
  for (const replica of model.replicas) {
    for (const [id, address] of new Map(replica.ranks.map((rank) => [rank.node_id, rank.node]))) {
      homes.set(id, homes.get(id) ?? { id, address, state: "gone", replicas: [] }).get(id).replicas.push(replica);
    }
  }
  const heads = ["Replica", "State", "Role", "Ranks", "Running", "Waiting", "KV in use", "A step", "Weights", "Adapters"];
  return table(heads, [...homes.values()].map((node) => {
    const bar = node.state !== "open" && el(`span.${node.state}`, ` ${node.state}`, node.reason && `: ${node.reason}`);
    const name = el("td", `Node ${node.address} `, el("span.faint", node.id.slice(0, 8)), bar);
    return [el("tr.node", Object.assign(name, { colSpan: heads.length })), node.replicas.map((r) => replicaRow(r, before))];
  }));
}

function cacheTiers(model) {
  const own = { model_name: model.name };
  const now = (name, labels) => sum(readings.at(-1), name, { ...own, ...labels });
  const tiers = new Set(select(readings.at(-1), "shoal_kv_store_down", own).map((sample) => sample.tier));
  const room = total(model.replicas.map((replica) => replica.limits.kv_tokens));
  const hits = now("vllm:prefix_cache_hits_total") / now("vllm:prefix_cache_queries_total");
  return el("div.tiers", el("h3", "Cache tiers"), table(["Tier", "State", "Hits", "Loaded", "Saved", "Errors"], [
    row("all, with the pools", `${count(room)} tokens`, share(hits), "", "", ""),
    [...tiers].map((tier) => {
      const of = (name, more) => now(`shoal_kv_store_${name}`, { tier, ...more });
      const state = of("down") ? el("span.bad", `down for ${of("down")} ranks`) : el("span.ready", "up");
      const moved = ["load", "save"].map((operation) => bytes(of("bytes_total", { operation })));
      return row(tier, state, share(of("hits_total") / of("queries_total")), ...moved, of("errors_total"));
    }),
  ]));
}

function heatMap(model) {
  const all = model.replicas.map((replica) => replica.experts).filter(Boolean);
  if (!all.length) return null;
  const load = all[0].load.map((layer, y) => layer.map((_, x) => total(all.map((experts) => experts.load[y][x]))));
  const canvas = Object.assign(el("canvas.heat"), { width: load[0].length, height: load.length, role: "img" });
  const pen = canvas.getContext("2d");
  load.forEach((layer, y) => {
    const mean = total(layer) / layer.length || 1;
    layer.forEach((tokens, x) => {
      const heat = Math.min(1, tokens / mean / 3);
      pen.fillStyle = `hsl(${50 - 50 * heat} 85% ${96 - 58 * heat}%)`;
      pen.fillRect(x, y, 1, 1);
    });
  });
  canvas.ariaLabel = `Load of ${canvas.width} experts in ${canvas.height} layers`;
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const x = Math.floor((offsetX * canvas.width) / canvas.clientWidth);
    const y = Math.floor((offsetY * canvas.height) / canvas.clientHeight);
    canvas.title = `Layer ${y}, expert ${x}: ${count(load[y]?.[x])} tokens`;
  };
  const worst = Math.max(...all.map((experts) => experts.imbalance)).toFixed(2);
  const legend = `Layers down, experts across; darkest is three times the mean. Imbalance of ranks: ${worst}.`;
  return el("div", el("h3", "Expert load"), canvas, el("p.faint", legend));
}

function modelSection(model, nodes) {
  const ready = model.replicas.filter((replica) => replica.state === "ready").length;
  const facts = [
    `${ready} of ${model.desired_replicas + model.desired_prefill_replicas} replicas ready`,
    model.max_replicas && `autoscaling from ${model.min_replicas} to ${model.max_replicas}`,
    `weights ${model.weight_version}`,
  ];
  const cautions = [model.paused && "paused", model.asleep.length && "asleep", model.changing && "changing its settings"];
  const varying = model.replicas.find((replica) => replica.why_not_deterministic);
  cautions.push(varying && `not deterministic: ${varying.why_not_deterministic}`);
  const pinned = new Set(model.pinned_adapters);
  const adapters = model.adapters.map((name) => el("span.chip", el("bdi", name), pinned.has(name) && el("span.faint", " pinned")));
  return el(
    "section",
    el("div.title", el("h2", model.name), chips(facts.filter(Boolean)),
      [...cautions, model.shortage].filter(Boolean).map((text) => el("span.chip.wary", text))),
    tiles(model),
    el("h3", "Replicas"),
    replicasByNode(model, nodes),
    el("div.columns",
      el("div", cacheTiers(model), el("h3", "Adapters"), el("p.adapters", adapters.length ? adapters : "None")),
      heatMap(model)),
  );
}

function decisions(list) {
  const clock = (seconds) => el("time", new Date(1000 * seconds).toLocaleTimeString());
  const items = list.toReversed().map((one) => el(one.failure ? "li.bad" : "li", clock(one.time), one.text));
  return el("section", el("h2", "Recent decisions"), el("ol.decisions", items));
}

// Polling

async function ask(path) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, { headers, signal: AbortSignal.timeout(10 * POLL_MS) });
  if (reply.ok) return reply;
  byId("login").hidden = reply.status !== 401;
  if (reply.status === 401) throw new Error(key ? "That key was refused" : "This fleet needs its admin key");
  throw new Error((await reply.json().catch(() => null))?.error?.message ?? `The server answered ${reply.status}`);
}

async function refresh() {
  let trouble = null;
  try {
    const status = await (await ask("status")).json();
    const samples = parseMetrics(await (await ask("../metrics")).text());
    readings.push({ at: performance.now() / 1000, status, samples, tiles: new Map() });
    readings.splice(0, readings.length - KEPT);
    byId("login").hidden = true;
    const sections = [...status.models.map((model) => modelSection(model, status.nodes)), decisions(status.decisions)];
    if (getSelection().isCollapsed) byId("fleet").replaceChildren(...sections); // so that text can be copied
  } catch (error) {
    trouble = error.message;
  }
  byId("link").textContent = trouble ?? `Live, as of ${new Date().toLocaleTimeString()}`;
  byId("link").classList.toggle("bad", trouble !== null);
  byId("fleet").classList.toggle("stale", trouble !== null);
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
  getSelection().removeAllRanges();
  refresh();
};

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
