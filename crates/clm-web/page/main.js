// Joins the API, the address and the views.

import { Fault, poll } from "./api.js";
import { absentCluster, clusterView } from "./cluster.js";
import * as controls from "./controls.js";
import { byId, render } from "./dom.js";
import * as filters from "./filters.js";
import { banners, vitals } from "./health.js";
import { tracksOf } from "./lanes.js";
import { recentOrders } from "./orders.js";
import { pipeline } from "./pipeline.js";
import * as pointer from "./pointer.js";
import { nameOf, narrow, queryOf, searched, sorted } from "./query.js";
import { searchView } from "./release.js";
import { watchReleases } from "./releases.js";
import { current, go, listing } from "./route.js";
import * as table from "./table.js";
import { timeline } from "./timeline.js";

/** @import {Reading} from "./api.js" */
/** @import {Releases} from "./releases.js" */

/** The controller is asked about a search once the typing has paused for this long. */
const TYPING_MS = 200;

const [app, main, panel, search] = ["app", "main", "cluster", "search"].map(byId);

/** The last good one. It stays on show while the controller cannot be reached. @type {Reading | undefined} */
let reading;
/** @type {Fault | undefined} */
let fault;
/** @type {Releases} */
let releases = {};
let route = current();
/** What the controller is asked about. */
let query = queryOf(route);
/** The query whose answer the table shows. A new answer replaces even rows that are pointed at. @type {string=} */
let answered;
let typingTimer = 0;

function draw() {
  pointer.keepingTableInPlace(() => {
    app.classList.toggle("is-stale", Boolean(fault));
    app.classList.toggle("has-cluster", Boolean(route.cluster));
    app.classList.toggle("has-query", Boolean(route.q));
    app.classList.toggle("has-filter", Boolean(route.state || route.stage || route.reason));
    render(byId("banners"), banners(reading?.status, fault));
    render(byId("vitals"), vitals(reading, fault));
    render(byId("account"), controls.account());
    drawCluster();
    if (reading) drawFleet(reading);
  });
}

function drawCluster() {
  const answer = reading?.asked === route.cluster ? reading : undefined;
  const why = answer ? "This controller has no such cluster." : fault ? "It cannot be read now." : "Loading…";
  panel.hidden = !route.cluster;
  render(panel, route.cluster &&
    (answer?.cluster ? clusterView(answer.cluster, answer.status.now) : absentCluster(route.cluster, why)));
  const title = answer?.cluster ? `${nameOf(answer.cluster)} · clm` : "clm";
  if (document.title !== title) document.title = title;
}

/** @param {Reading} reading */
function drawFleet({ status, rows: all, asked, cluster }) {
  const tracks = tracksOf(status.stages, all);
  const answer = releases.search?.query === queryOf(route) ? releases.search : undefined;
  const named = answer?.found ?? [];
  render(byId("release"), answer && searchView(answer, tracks.flatMap((track) => track.stages), status));
  render(byId("pipeline"), pipeline(tracks, status, releases.list ?? []));

  const stages = [...new Set([...status.stages, ...all].map(({ stage }) => stage))];
  const found = searched(all, queryOf(route), named);
  const narrowed = narrow(found, route);
  const shown = sorted(narrowed.filter((row) => !route.state || row.state === route.state), route.sort, stages);
  const isHeld = pointer.isPointedAt() && answer?.query === answered;
  const drawn = isHeld ? table.inLastOrder(shown, all) : shown;
  answered = answer?.query;
  filters.drawFilters(route, { all, found, narrowed, shown, drawn }, stages, answer);
  table.drawTable(drawn, route, asked === route.cluster && cluster ? cluster.id : route.cluster, status.now);

  render(byId("timeline"), timeline(releases, status, named.map(({ id }) => id)));
  render(byId("orders"), recentOrders(status.orders, status.now));
  render(byId("version"), `clm ${status.version}`);
}

app.hidden = false;
filters.listen();
table.listen();
pointer.listen(draw);
draw();

const refreshReleases = watchReleases(() => ({ reading, query }), (result) => {
  releases = result;
  draw();
});

const pollNow = poll(() => route.cluster, (result) => {
  if (result instanceof Fault) {
    fault = result;
  } else {
    fault = undefined;
    reading = result;
    refreshReleases();
  }
  draw();
});

controls.listen(() => {
  draw();
  pollNow();
});

/** @param {boolean} isTyped */
function startSearch(isTyped) {
  main.scrollTop = 0;
  // The link that led here may be gone.
  if (!isTyped && document.activeElement === document.body) main.focus();
  clearTimeout(typingTimer);
  typingTimer = setTimeout(() => {
    query = queryOf(route);
    refreshReleases();
  }, isTyped ? TYPING_MS : 0);
}

addEventListener("hashchange", () => {
  const before = route;
  const hadFocus = panel.contains(document.activeElement);
  const wasOpen = reading?.cluster?.id ?? before.cluster;
  route = current();
  if (listing(route) !== listing(before)) pointer.letGo();
  const hadStages = byId("pipeline").offsetParent !== null;
  draw();
  // On a phone, a filter's results take the place of the stages.
  if (hadStages && byId("pipeline").offsetParent === null) main.scrollTop = 0;
  if (route.q !== before.q) startSearch(document.activeElement === search);
  if (route.cluster === before.cluster) return;
  if (route.cluster) {
    pollNow();
    panel.scrollTop = 0;
    panel.focus({ preventScroll: true });
  } else if (hadFocus && route.q === before.q) {
    table.focusRow(wasOpen);
  }
});

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) return;
  if (event.target === search) {
    if (event.key !== "Enter" && event.key !== "ArrowDown") return;
    table.focusRow();
  } else if (event.key === "/") {
    search.focus();
  } else if (event.key === "Escape" && route.cluster) {
    go({ cluster: "" });
  } else {
    return;
  }
  event.preventDefault();
});
