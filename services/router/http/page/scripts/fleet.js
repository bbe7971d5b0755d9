// The panel with the load, the workers and the tokenizers, which follows /status.

const CHART_POINTS = 60;
const sum = (items, of) => items.reduce((total, item) => total + Number(of(item) ?? 0), 0);
const rates = Array(CHART_POINTS).fill(0);
let lastLook = null;
let knownWorkers = [];
let baseModels = new Map(); // By an adapter's name.

// Of the chosen model. It is Infinity until a worker has been seen.
function contextLength() {
  const model = baseModels.get($("#model").value) ?? $("#model").value;
  const own = knownWorkers.filter((worker) => worker.max_model_len && worker.models.includes(model));
  return Math.min(...own.map((worker) => worker.max_model_len));
}

function showState(target, state) {
  if (target.dataset.state !== state) target.textContent = target.dataset.state = state;
}

function showPeer(item, { address, state, problem, load, answers, weights, source }) {
  setText($(".address", item), address);
  showState($(".state", item), state);
  const used = load?.total_blocks ? load.used_blocks / load.total_blocks : null;
  Object.assign($("progress", item), { hidden: used === null, value: used ?? 0 });
  let note = answers ? `${answers} running` : "";
  if (used !== null) note = `${load.running} running · ${load.waiting} waiting · cache ${Math.round(100 * used)}%`;
  setText($(".note:last-child", item), problem || note);
  setText($(".weights", item), weights ? `${weights.slice(0, 8)} ${source}` : "");
}

// A peer keeps its elements for as long as it is listed, so that their text can be selected and copied.
function showPeers(list, peers) {
  const shown = new Map([...list.children].map((item) => [item.dataset.address, item]));
  for (const peer of peers) {
    const item = shown.get(peer.address) ?? list.appendChild(fromTemplate("#peer"));
    shown.delete((item.dataset.address = peer.address));
    showPeer(item, peer);
  }
  for (const gone of shown.values()) gone.remove();
}

function showModels(names) {
  const select = $("#model");
  if (!names.length || names.join("\n") === [...select.options].map((option) => option.value).join("\n")) return;
  const chosen = recall("model") ?? select.value;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  select.hidden = false;
}

function showRate(tokens) {
  const now = performance.now();
  if (lastLook) {
    const rate = Math.max(0, (1000 * (tokens - lastLook.tokens)) / (now - lastLook.now));
    setText($("#rate"), Math.round(rate).toLocaleString());
    rates.push(rate);
    rates.shift();
  }
  lastLook = { tokens, now };
  const top = Math.max(1, ...rates);
  const points = rates.map((rate, x) => `${x},${40 - (40 * rate) / top}`).join(" ");
  $("#chart polyline").setAttribute("points", points);
  $("#chart polygon").setAttribute("points", `0,40 ${points} ${CHART_POINTS - 1},40`);
}

function showFleet({ ready, models, workers, tokenizers }) {
  knownWorkers = workers;
  showState($("#state"), ready ? "ready" : "not ready");
  const chatting = models.filter((model) => model.tasks.includes("generate"));
  baseModels = new Map(chatting.flatMap((model) => (model.adapters ?? []).map((name) => [name, model.names[0]])));
  showModels([...chatting.map((model) => model.names[0]), ...baseModels.keys()]);
  showRate(sum(models, (model) => model.generated_tokens));
  const queued = sum(models, (model) => model.queued) + sum(workers, (worker) => worker.load?.waiting);
  setText($("#running"), String(sum(workers, (worker) => worker.load?.running)));
  setText($("#queued"), String(queued));
  showPeers($("#workers"), workers);
  showPeers($("#tokenizers"), tokenizers);
}

async function watchFleet() {
  try {
    if (!document.hidden && $("#unlock").hidden) showFleet(await fetchStatus());
  } catch (error) {
    showState($("#state"), error.status === 401 ? "locked" : "unreachable");
    for (const list of ["#workers", "#tokenizers"]) showPeers($(list), []);
    for (const figure of ["#rate", "#running", "#queued"]) setText($(figure), "–");
    lastLook = null;
  }
  setTimeout(watchFleet, 1000);
}

$("#model").onchange = () => remember("model", $("#model").value);
watchFleet();
