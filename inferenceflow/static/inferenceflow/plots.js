// Draws each `canvas[data-plot]` from the JSON that follows it, with the theme's Chart.js.

const MODEL_COLORS = ["#6366f1", "#0ea5e9", "#d946ef", "#f59e0b", "#14b8a6", "#f43f5e"];
const TIME_TICKS = [0.1, 0.3, 1, 3, 10, 30, 60, 180, 600, 1800, 3600, 10800, 86400, 604800];

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

const dollars = (microUsd) =>
  (microUsd / 1e6).toLocaleString("en-US", {
    style: "currency",
    currency: "USD",
    maximumFractionDigits: microUsd < 1e6 ? 6 : 2,
  });

function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "m"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Number((seconds / size).toFixed(1))}${unit}`;
}

const timeAxis = () => ({
  grid: { display: false },
  ticks: { autoSkipPadding: 24, maxRotation: 0 },
});
const amountAxis = (ticks) => ({
  beginAtZero: true,
  border: { display: false },
  ticks: { maxTicksLimit: 5, ...ticks },
});

const PLOTS = {
  throughput: ({ labels, models }) => ({
    type: "line",
    data: {
      labels,
      datasets: Object.entries(models).map(([label, data], index) => {
        const borderColor = MODEL_COLORS[index % MODEL_COLORS.length];
        return { label, data, borderColor, backgroundColor: `${borderColor}22`, fill: true };
      }),
    },
    options: {
      elements: { point: { radius: 0 }, line: { borderWidth: 2 } },
      interaction: { mode: "index", intersect: false },
      plugins: { legend: { align: "start", labels: { boxWidth: 10, boxHeight: 10 } } },
      scales: { x: timeAxis(), y: amountAxis() },
    },
  }),

  money: ({ labels, revenues, costs }) => ({
    type: "bar",
    data: {
      labels,
      datasets: [
        { label: "Revenue", data: revenues, backgroundColor: color("--revenue") },
        { label: "GPU cost", data: costs, backgroundColor: color("--cost") },
      ],
    },
    options: {
      elements: { bar: { borderRadius: 2 } },
      interaction: { mode: "index", intersect: false },
      plugins: {
        legend: { display: false },
        tooltip: {
          callbacks: {
            label: ({ dataset, raw }) => `${dataset.label}: ${raw === null ? "unknown" : dollars(raw)}`,
          },
        },
      },
      scales: { x: timeAxis(), y: amountAxis({ callback: dollars, precision: 0 }) },
    },
  }),

  accuracy: (jobs) => {
    const [least, most] = [TIME_TICKS[0], TIME_TICKS.at(-1)];
    const clamp = (seconds) => Math.min(most, Math.max(least, seconds));
    const points = jobs.map((job) => ({ ...job, x: clamp(job.predicted), y: clamp(job.real) }));
    const times = points.flatMap(({ x, y }) => [x, y]);
    const min = TIME_TICKS.findLast((tick) => tick < Math.min(...times)) ?? least;
    const max = TIME_TICKS.find((tick) => tick > Math.max(...times)) ?? most;
    const axis = (text) => ({
      type: "logarithmic",
      min,
      max,
      title: { display: true, text },
      ticks: { callback: duration, maxRotation: 0 },
      afterBuildTicks: (scale) => {
        scale.ticks = TIME_TICKS.filter((t) => min <= t && t <= max).map((value) => ({ value }));
      },
    });
    const dots = points.map((job) => color(job.within_bound ? "--within" : "--bad"));
    const diagonal = [{ x: min, y: min }, { x: max, y: max }];
    return {
      type: "scatter",
      data: {
        datasets: [
          { data: points, backgroundColor: dots, borderWidth: 0, pointRadius: 4 },
          {
            data: diagonal,
            showLine: true,
            borderColor: color("--subtle"),
            borderDash: [4, 4],
            borderWidth: 1,
            pointRadius: 0,
            pointHitRadius: 0,
          },
        ],
      },
      options: {
        plugins: {
          legend: { display: false },
          tooltip: {
            callbacks: {
              label: ({ raw }) => `${raw.job}: predicted ${duration(raw.predicted)}, took ${duration(raw.real)}`,
            },
          },
        },
        scales: { x: axis("Predicted"), y: axis("Real") },
      },
    };
  },
};

function draw() {
  Object.values(Chart.instances).forEach((chart) => chart.destroy());
  Chart.defaults.set({
    animation: false,
    maintainAspectRatio: false,
    color: color("--subtle"),
    borderColor: color("--line"),
    font: { family: "Inter", size: 11 },
  });
  for (const canvas of document.querySelectorAll("canvas[data-plot]")) {
    const data = JSON.parse(canvas.nextElementSibling.textContent);
    new Chart(canvas, PLOTS[canvas.dataset.plot](data));
  }
}

window.addEventListener("load", async () => {
  await document.fonts.load("11px Inter");
  draw();
  document.addEventListener("refreshed", draw);
  // The root's class says whether the theme is light or dark.
  new MutationObserver(draw).observe(document.documentElement, { attributeFilter: ["class"] });
});
