// Plays the terminal, and keeps it and the timeline at the same moment.
"use strict";

const panel = document.getElementById("terminal");
const [glass, button, slider, clock, marks] = [".glass", "button", "input", "output", ".marks"].map((it) =>
  panel.querySelector(it),
);
let player, times, loaded, playing = false, followsEnd = true;

const seconds = (time) => `${Math.floor(time / 60)}:${(time % 60).toFixed(1).padStart(4, "0")}`;
const timeOf = (step) => times[step.dataset.seq - 1] ?? Infinity;

function show(time) {
  slider.value = time;
  slider.ariaValueText = seconds(time);
  clock.textContent = `${seconds(time)} / ${seconds(+slider.max)}`;
  requestAnimationFrame(() => {
    // The panel may be lower than the terminal.
    const last = [...glass.querySelectorAll(".ap-line")].findLast((line) => line.textContent.trim());
    glass.scrollTop = (last?.offsetTop ?? 0) + 50 - glass.clientHeight;
  });
}

function point(step) {
  document.querySelector(".now")?.classList.remove("now");
  step?.classList.add("now");
}

function pointAt(time) {
  const step = [...document.querySelectorAll(".timeline > li")].find((it) => timeOf(it) >= time);
  const beside = getComputedStyle(panel).position === "sticky";
  if (beside && step && !step.matches(".now")) step.scrollIntoView({ block: "nearest" });
  point(step);
}

async function seek(time) {
  await player.seek(time + 5e-7); // Past the frame itself, and short of the next.
  show(time);
}

async function seekTarget() {
  const step = document.getElementById(location.hash.slice(1))?.closest(".timeline > li");
  if (!step || !player) return;
  followsEnd = false;
  point(step);
  await seek(Math.min(timeOf(step), slider.max));
}

function mark([seq, kind, title, href]) {
  const link = Object.assign(document.createElement("a"), { className: kind, title, href, tabIndex: -1 });
  link.style.left = `${(100 * times[seq - 1]) / slider.max}%`;
  return link;
}

async function load() {
  const events = panel.dataset.events;
  if (playing || events === "0" || events === loaded) return;
  loaded = events;
  const found = await (await fetch(panel.dataset.playback)).json();
  const [first, kept] = [!player, +slider.value];
  player?.dispose();
  times = found.times;
  player = AsciinemaPlayer.create({ data: found.cast }, glass, {
    controls: false,
    preload: true,
    fit: false,
    terminalFontSize: "12px",
    terminalLineHeight: 1.25,
    terminalFontFamily: getComputedStyle(glass).fontFamily,
    cursorMode: "steady",
  });
  for (const name of ["playing", "pause", "ended"]) {
    player.addEventListener(name, () => {
      playing = name === "playing";
      button.textContent = playing ? "Pause" : "Play";
      if (playing) tick();
      else load();
      if (name === "ended") show(+slider.max);
    });
  }
  slider.max = times.at(-1);
  marks.replaceChildren(...found.marks.map(mark));
  await seek(followsEnd ? +slider.max : kept);
  if (first) await seekTarget();
  button.disabled = slider.disabled = false;
}

async function tick() {
  const time = await player.getCurrentTime();
  if (!playing) return;
  show(time);
  pointAt(time);
  requestAnimationFrame(tick);
}

button.addEventListener("click", async () => {
  followsEnd = false;
  if (playing) return player.pause();
  if (slider.max - slider.value < 1e-3) await seek(0);
  await player.play();
});
slider.addEventListener("input", () => {
  followsEnd = false;
  pointAt(+slider.value);
  seek(+slider.value);
});
addEventListener("hashchange", seekTarget);
document.addEventListener("refreshed", load);
load();
