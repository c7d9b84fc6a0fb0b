// What is drawn on canvases.

const themeColour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function blank(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return { pen, width, height };
}

function drawTrend(canvas, values, top) {
  const { pen, width, height } = blank(canvas);
  values.forEach((value, i) => {
    pen.lineTo((width * i) / Math.max(1, values.length - 1), height - 1 - ((height - 2) * value) / top);
  });
  pen.strokeStyle = pen.fillStyle = themeColour("accent");
  pen.lineWidth = 1.5;
  pen.stroke();
  pen.lineTo(width, height);
  pen.lineTo(0, height);
  pen.globalAlpha = 0.12;
  pen.fill();
}

function drawBatch(data, colourBy) {
  const { pen, width, height } = blank($("batch"));
  const { cells, step_ms: times, columns } = data.batch;
  const seats = cells.seat.reduce((most, seat) => Math.max(most, seat + 1), Math.min(8, data.seats));
  const left = 56, timeHeight = 26, gridHeight = height - timeHeight - 8;
  const across = (width - left) / columns, down = gridHeight / seats;
  const gap = (size) => (size >= 5 ? 1 : 0);
  const x = (step) => left + (columns - times.length + step) * across;
  const fill = (step, seat) => pen.fillRect(x(step), seat * down, across - gap(across), down - gap(down));

  pen.fillStyle = themeColour("empty");
  pen.fillRect(left, 0, width - left, gridHeight);
  const card = themeColour("card");
  cells.step.forEach((step, i) => {
    const seat = cells.seat[i];
    pen.fillStyle =
      colourBy === "loop" ? loopColour(cells.loop[i], data.max_depth) : workloadColour(cells.workload[i]);
    fill(step, seat);
    if (cells.rows[i] > 1) {
      pen.fillStyle = card;
      pen.fillRect(x(step) + (across - 1) / 2 - 1.5, (seat + 0.5) * down - 2, 3, 3);
    }
  });

  const longest = Math.max(...times, 0.001);
  pen.fillStyle = themeColour("faint");
  pen.font = `11px ${getComputedStyle(document.body).fontFamily}`;
  pen.textBaseline = "middle";
  pen.fillText("Seat 1", 0, Math.max(6, down / 2));
  if (seats > 1) pen.fillText(`Seat ${seats}`, 0, gridHeight - Math.max(6, down / 2));
  pen.fillText("Step time", 0, height - 6);
  pen.globalAlpha = 0.5;
  times.forEach((ms, step) => {
    const bar = Math.max(1, (timeHeight * ms) / longest);
    pen.fillRect(x(step), height - bar, across - gap(across), bar);
  });

  const busy = times.reduce((sum, ms) => sum + ms, 0);
  const age = data.batch.age_ms > 2000 ? `, ${duration(data.batch.age_ms)} ago` : "";
  $("batch-note").textContent = times.length
    ? `the last ${times.length} steps${age}: ${duration(busy)} in all, the longest ${duration(longest)}`
    : "no step has run yet";
  const legend =
    colourBy === "loop"
      ? loopLegend(data.max_depth, (loop) => `loop ${loop}`)
      : data.workloads.map((each, i) => make("span", {}, swatch(workloadColour(i)), each.name));
  $("batch-legend").replaceChildren(...legend, make("span", {}, "▫ a prompt or drafts"));
}
