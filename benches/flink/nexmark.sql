-- Nexmark in Flink SQL. This first part is for all queries. Flink cannot run q6.
CREATE TABLE events (
  Person ROW<id BIGINT, name STRING, email_address STRING, credit_card STRING, city STRING, state STRING, date_time BIGINT, extra STRING>,
  Auction ROW<id BIGINT, item_name STRING, description STRING, initial_bid BIGINT, reserve BIGINT, date_time BIGINT, expires BIGINT,
    seller BIGINT, category BIGINT, extra STRING>,
  Bid ROW<auction BIGINT, bidder BIGINT, price BIGINT, channel STRING, url STRING, date_time BIGINT, extra STRING>,
  written TIMESTAMP_LTZ(3) METADATA FROM 'timestamp',
  ts AS noted(written),
  WATERMARK FOR ts AS ts - INTERVAL '0.001' SECOND
) WITH ($SOURCE, 'connector' = 'kafka', 'format' = 'json', 'scan.startup.mode' = 'earliest-offset', 'scan.bounded.mode' = 'latest-offset',
  'properties.max.poll.records' = '2000');
CREATE VIEW person AS SELECT Person.*, ts FROM events WHERE Person IS NOT NULL;
CREATE VIEW auction AS SELECT Auction.*, ts FROM events WHERE Auction IS NOT NULL;
CREATE VIEW bid AS SELECT Bid.*, ts FROM events WHERE Bid IS NOT NULL;

-- q0
CREATE TABLE results WITH ($APPEND) AS SELECT auction, bidder, price, date_time, extra FROM bid;

-- q1
CREATE TABLE results WITH ($APPEND) AS SELECT auction, bidder, price * 908 / 1000 AS price, date_time, extra FROM bid;

-- q2
CREATE TABLE results WITH ($APPEND) AS SELECT auction, price FROM bid WHERE MOD(auction, 123) = 0;

-- q3
CREATE TABLE results WITH ($APPEND) AS
SELECT p.name, p.city, p.state, a.id FROM auction a JOIN person p ON a.seller = p.id
WHERE a.category = 10 AND p.state IN ('or', 'id', 'ca');

-- q4
CREATE TABLE results (category BIGINT, average BIGINT, PRIMARY KEY (category) NOT ENFORCED) WITH ($UPSERT);
INSERT INTO results SELECT category, AVG(best) FROM (
  SELECT MAX(b.price) AS best, a.category FROM auction a JOIN bid b ON a.id = b.auction
  WHERE b.date_time BETWEEN a.date_time AND a.expires GROUP BY a.id, a.category
) GROUP BY category;

-- q5
CREATE VIEW counts AS SELECT auction, COUNT(*) AS num, window_start, window_end
FROM TABLE(HOP(TABLE bid, DESCRIPTOR(ts), INTERVAL '2' SECOND, INTERVAL '10' SECOND)) GROUP BY auction, window_start, window_end;
CREATE TABLE results WITH ($APPEND) AS
SELECT c.auction, c.num FROM counts c
JOIN (SELECT MAX(num) AS most, window_start, window_end FROM counts GROUP BY window_start, window_end) m
ON c.window_start = m.window_start AND c.window_end = m.window_end AND c.num >= m.most;

-- q7
CREATE TABLE results WITH ($APPEND) AS
SELECT b.auction, b.bidder, b.price, b.date_time, b.extra FROM bid b
JOIN (
  SELECT MAX(price) AS highest, window_time FROM TABLE(TUMBLE(TABLE bid, DESCRIPTOR(ts), INTERVAL '10' SECOND))
  GROUP BY window_start, window_end, window_time
) m ON b.price = m.highest WHERE b.ts BETWEEN m.window_time - INTERVAL '9.999' SECOND AND m.window_time;

-- q8
CREATE TABLE results WITH ($APPEND) AS
SELECT p.id, p.name, p.date_time / 10000 * 10000 AS start_time FROM (
  SELECT id, name, MIN(date_time) AS date_time, window_start, window_end FROM TABLE(TUMBLE(TABLE person, DESCRIPTOR(ts), INTERVAL '10' SECOND))
  GROUP BY id, name, window_start, window_end
) p JOIN (
  SELECT seller, window_start, window_end FROM TABLE(TUMBLE(TABLE auction, DESCRIPTOR(ts), INTERVAL '10' SECOND))
  GROUP BY seller, window_start, window_end
) a ON p.id = a.seller AND p.window_start = a.window_start AND p.window_end = a.window_end;

-- q9
CREATE TABLE results (
  id BIGINT, item_name STRING, description STRING, initial_bid BIGINT, reserve BIGINT, date_time BIGINT, expires BIGINT, seller BIGINT,
  category BIGINT, extra STRING, bidder BIGINT, price BIGINT, bid_date_time BIGINT, bid_extra STRING, PRIMARY KEY (id) NOT ENFORCED
) WITH ($UPSERT);
INSERT INTO results
SELECT id, item_name, description, initial_bid, reserve, date_time, expires, seller, category, extra, bidder, price, bid_date_time, bid_extra
FROM (
  SELECT a.id, a.item_name, a.description, a.initial_bid, a.reserve, a.date_time, a.expires, a.seller, a.category, a.extra,
    b.bidder, b.price, b.date_time AS bid_date_time, b.extra AS bid_extra,
    ROW_NUMBER() OVER (PARTITION BY a.id ORDER BY b.price DESC, b.date_time ASC) AS place
  FROM auction a JOIN bid b ON a.id = b.auction WHERE b.date_time BETWEEN a.date_time AND a.expires
) WHERE place <= 1;

-- q11
CREATE TABLE results WITH ($APPEND) AS
SELECT bidder, COUNT(*) AS bids, MIN(date_time) AS start_time FROM bid GROUP BY bidder, SESSION(ts, INTERVAL '10' SECOND);

-- q20
CREATE TABLE results WITH ($APPEND) AS
SELECT b.auction, b.bidder, b.price, b.channel, b.url, b.date_time AS bid_date_time, b.extra AS bid_extra, a.item_name, a.description,
  a.initial_bid, a.reserve, a.date_time, a.expires, a.seller, a.category, a.extra
FROM bid b JOIN auction a ON b.auction = a.id WHERE a.category = 10;
