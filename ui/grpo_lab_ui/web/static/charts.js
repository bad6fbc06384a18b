// Runs once for the charts component. Gradio provides `element`, `props` and `watch`.
// The grid sits beside the component's own element, whose content Gradio resets at each update.
const grid = document.createElement("div");
grid.className = "charts";
element.after(grid);
const cards = new Map();
const resizer = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.offsetWidth && target.data) Plotly.Plots.resize(target);
});

function newCard(key) {
  const card = document.createElement("figure");
  card.dataset.key = key;
  const save = Object.assign(document.createElement("button"), { textContent: "PNG", title: "Download this chart" });
  save.onclick = () => download(card);
  card.append(document.createElement("figcaption"), document.createElement("small"), save, document.createElement("div"));
  resizer.observe(card.lastChild);
  cards.set(key, card);
  return card;
}

// On the page the title is the card's and the background is the theme's, so the picture needs its own.
function download(card) {
  const { data, layout } = card.lastChild;
  const labelled = {
    ...layout,
    title: { text: layout.meta.title, subtitle: { text: layout.meta.source }, y: 0.96 },
    margin: { ...layout.margin, t: 110 },
    font: { ...layout.font, color: "#27272a" },
    paper_bgcolor: "white",
  };
  const filename = card.dataset.key.replaceAll("/", "-");
  Plotly.downloadImage({ data, layout: labelled }, { format: "png", width: 900, height: 540, scale: 2, filename });
}

function draw() {
  const charts = JSON.parse(props.value);
  for (const [key, card] of cards) {
    if (charts.some((chart) => chart.key === key)) continue;
    resizer.unobserve(card.lastChild);
    Plotly.purge(card.lastChild);
    card.remove();
    cards.delete(key);
  }
  const wanted = charts.map(({ key }) => cards.get(key) ?? newCard(key));
  if (wanted.some((card, place) => grid.children[place] !== card)) grid.append(...wanted);
  charts.forEach(({ title, help, data, layout }, place) => {
    wanted[place].firstChild.textContent = title;
    wanted[place].querySelector("small").textContent = help;
    Plotly.react(wanted[place].lastChild, data, layout, { displayModeBar: false });
  });
}

watch("value", draw);
draw();
