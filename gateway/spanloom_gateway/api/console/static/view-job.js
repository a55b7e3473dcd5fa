// One job: where it runs, with its parallel groups; why there, or why not; and its story.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { capital, number, sentence } from "./format.js";
import { axesOf, boundsOf, colouringOf, indexOf, ranksOf } from "./groups.js";
import { jobActions } from "./job-actions.js";
import { explanationCard, membersCard, runsCard, storyOf, summaryCard } from "./job-cards.js";
import { GpuMap } from "./map.js";
import { notesOf, readHardware, whereIs } from "./map-data.js";
import { paint } from "./map-paint.js";
import { rosterPage } from "./paging.js";
import { badge, choices } from "./parts.js";

const MEMBERS_PAGE = { parameter: "members", size: 25 };
const READING = "Reading the log…";
const WAYS = { index: "Index in group", group: "Group" };

export class JobView {
  #map = new GpuMap();
  #title = h("div", { class: "row" });
  #lead = h("div", { class: "column" });
  #controls = h("div", { class: "row" });
  #legend = h("div", { class: "row legend muted" });
  #cards = h("div", { class: "column" });
  #story = h("div", {}, READING);
  #storyWanted = null;
  #isReadingStory = false;
  element = h(
    "div",
    { class: "split wide" },
    h("div", { class: "column" }, this.#title, this.#lead, this.#controls, this.#map.element, this.#legend),
    h(
      "aside",
      { class: "column" },
      this.#cards,
      h("section", { class: "card" }, h("h2", {}, "Story"), this.#story),
    ),
  );

  async show(route, nowS, signal) {
    const [path, at] = [`jobs/${encodeURIComponent(route.id)}`, route.at];
    const detail = await get(`${path}/detail`, { at }, signal);
    this.#readStory(at, () => get(`${path}/story`, { at }, signal));
    const { why } = detail;
    const { job } = why;
    const { kind } = job;
    const run = job.runs.at(-1);
    const isWaiting = job.state === "queued" || job.state === "suspended";
    const hasMap = !isWaiting && Boolean(run?.workers.some(({ gpus }) => gpus.length));
    const axes = kind === "slice" ? [] : axesOf(detail.sizes);
    const query = { at, parent: job.id, order: "newest" };
    const members = kind !== "job" && membersCard(job, await rosterPage(query, signal, MEMBERS_PAGE));
    const actions = await jobActions(job, route, signal);
    if (hasMap) this.#showRun(run, axes, route, await readHardware(at, signal));
    for (const part of [this.#controls, this.#map.element, this.#legend]) part.hidden = !hasMap;
    patch(
      this.#title,
      h("h1", {}, job.name),
      badge(job.state),
      kind !== "job" && badge(kind),
      h("code", { class: "muted" }, job.id),
      actions,
    );
    const explanation = explanationCard(why, isWaiting);
    patch(this.#lead, !hasMap && [explanation, members]);
    this.#lead.hidden = hasMap;
    patch(this.#cards, summaryCard(detail), hasMap && [members, explanation], runsCard(detail, nowS));
  }

  #showRun(run, axes, route, { region, maps }) {
    this.#map.arrange(maps);
    const { layout } = this.#map;
    const axis = axes.find(({ name }) => name === route.axis) ?? axes.at(-1);
    const by = Object.hasOwn(WAYS, route.by) ? route.by : "index";
    const ranks = ranksOf(layout, run);
    const { lookOf, legend } = colouringOf(ranks, axis, by);
    const heldOn = (link) =>
      run.spine.find(({ between }) => String(between) === String(link.between))?.gbps ?? 0;
    const describe = (rank) => [
      h("div", {}, h("b", {}, `Rank ${number(rank)}`)),
      h("div", {}, axes.map((dimension) => `${dimension.name} ${indexOf(rank, dimension)}`).join(" · ")),
    ];
    this.#map.show({
      painting: paint(layout.gpus, lookOf),
      notes: notesOf(region),
      links: region.spine
        .map((link) => ({ ...link, reserved_gbps: heldOn(link) }))
        .filter((link) => link.reserved_gbps),
      describe: (gpu) => [whereIs(layout, gpu), ranks[gpu] >= 0 && describe(ranks[gpu])],
      linkOf: () => null,
      home: boundsOf(layout, run),
    });
    const names = axes.map(({ name }) => name);
    const nameOf = (name) => `${capital(name)} × ${number(axes[names.indexOf(name)].size)}`;
    patch(
      this.#controls,
      axis && [
        choices("Dimension", "axis", names, axis.name, nameOf),
        choices("Colour by", "by", Object.keys(WAYS), by, (way) => WAYS[way]),
      ],
      run.end_s !== null && h("span", { class: "muted" }, "Where it last ran"),
    );
    patch(this.#legend, legend);
  }

  /** Loads the story in the background, since the first one takes a replay of the whole log. */
  async #readStory(at, read) {
    if (at !== this.#storyWanted?.at) patch(this.#story, READING);
    this.#storyWanted = { at, read };
    if (this.#isReadingStory) return;
    this.#isReadingStory = true;
    for (let last; last !== this.#storyWanted;) {
      last = this.#storyWanted;
      try {
        const { moments } = await last.read();
        if (last.at === this.#storyWanted.at) patch(this.#story, storyOf(moments));
      } catch (error) {
        if (error.status) patch(this.#story, sentence(error.message));
      }
    }
    this.#isReadingStory = false;
  }
}
