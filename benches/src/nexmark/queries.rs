//! Each query's result is a JSON object of the columns that its SQL has.

#![expect(non_camel_case_types, reason = "a row names the type of each field after the field")]

use std::{cmp::Reverse, time::Duration};

use sea_streamer::{BoxError, Timestamp, codec::Json, topology::*};
use serde::{Deserialize, Serialize};

use super::{Auction, Bid, Event, Person};

const TEN_SECONDS: Duration = Duration::from_secs(10);

/// A value with these fields, which serde writes as an object.
macro_rules! row {
    ($($column:ident: $value:expr),* $(,)?) => {{
        #[derive(Clone, Serialize, Deserialize)]

        struct Row<$($column),*> { $($column: $column),* }
        Row { $($column: $value),* }
    }};
}

fn people(events: &Stream<Event>) -> Stream<Person> {
    events.filter_map(|event| if let Event::Person(person) = event { Some(person) } else { None })
}

fn auctions(events: &Stream<Event>) -> Stream<Auction> {
    events
        .filter_map(|event| if let Event::Auction(auction) = event { Some(auction) } else { None })
}

fn bids(events: &Stream<Event>) -> Stream<Bid> {
    events.filter_map(|event| if let Event::Bid(bid) = event { Some(bid) } else { None })
}

/// Passes the bids through.
pub(super) fn q0(events: &Stream<Event>, output: &str) {
    bids(events)
        .map(|bid| row! {
            auction: bid.auction, bidder: bid.bidder, price: bid.price, date_time: bid.date_time,
            extra: bid.extra,
        })
        .to(output, Json);
}

/// Converts each bid to euros.
pub(super) fn q1(events: &Stream<Event>, output: &str) {
    bids(events)
        .map(|bid| {
            row! {
                auction: bid.auction, bidder: bid.bidder, price: bid.price * 908 / 1000,
                date_time: bid.date_time, extra: bid.extra,
            }
        })
        .to(output, Json);
}

/// Selects the bids on some auctions.
pub(super) fn q2(events: &Stream<Event>, output: &str) {
    bids(events)
        .filter(|bid| bid.auction % 123 == 0)
        .map(|bid| row! { auction: bid.auction, price: bid.price })
        .to(output, Json);
}

/// Who is selling in one category, in some states?
pub(super) fn q3(events: &Stream<Event>, output: &str) {
    let locals = people(events).filter(|person| ["or", "id", "ca"].contains(&&*person.state));
    let locals = locals.map(|person| (person.name, person.city, person.state)).to_table("locals");
    let offers = auctions(events).filter(|auction| auction.category == 10);
    offers
        .map(|auction| (auction.id, auction.seller))
        .to_table("offers")
        .join_foreign(
            "local-offers",
            &locals,
            |&(_, seller)| seller,
            |(id, _), (name, city, state)| row! { name: name, city: city, state: state, id: id },
        )
        .to(output, Json);
}

/// What decides whether a bid counts.
#[derive(Clone, Serialize, Deserialize)]
struct Terms {
    opens: u64,
    expires: u64,
    category: usize,
    seller: usize,
}

/// Each bid's price, with its auction's terms, if it came while that was open.
fn valid_prices(events: &Stream<Event>) -> Stream<(usize, Terms)> {
    let terms = auctions(events).map(|it| Terms {
        opens: it.date_time,
        expires: it.expires,
        category: it.category,
        seller: it.seller,
    });
    // A bid may come before its auction within one millisecond.
    let prices =
        bids(events).map(|bid| (bid.price, bid.date_time)).sort_within("prices", Duration::ZERO);
    prices.join(&terms.to_table("terms"), |bid, terms| (bid, terms)).filter_map(
        |((price, time), terms)| {
            (terms.opens..=terms.expires).contains(&time).then_some((price, terms))
        },
    )
}

/// The average of the winning prices in each category.
pub(super) fn q4(events: &Stream<Event>, output: &str) {
    valid_prices(events)
        .top("best", 1, |(price, _)| *price)
        .map(|best| (best[0].1.category, best[0].0))
        .group_by(|&(category, _)| category)
        .aggregate(
            "totals",
            (0, 0),
            |(sum, count), (_, price)| (sum + price, count + 1),
            |(sum, count), (_, price)| (sum - price, count - 1),
        )
        .map_with(|category: usize, (sum, count): (usize, usize)| {
            row! {
                category: category, average: sum / count.max(1),
            }
        })
        .latest_to(output, Json);
}

/// Every two seconds, the auctions with the most bids in the last ten.
pub(super) fn q5(events: &Stream<Event>, output: &str) {
    let two_seconds = Duration::from_secs(2);
    bids(events)
        .windowed(Windows::hopping(TEN_SECONDS, two_seconds).emit_on_close())
        .count("bids")
        .at_window_end()
        .with_key::<usize>()
        .key_by(|_| "all")
        .windowed(Windows::tumbling(two_seconds).emit_on_close())
        .top_with_ties("hottest", 1, |&(_, bids)| bids)
        .flat_map(|hottest| {
            hottest.into_iter().map(|(auction, num)| row! { auction: auction, num: num })
        })
        .to(output, Json);
}

/// Emits an auction's best price when it has expired.
struct Hammer;

impl Step<(usize, Terms)> for Hammer {
    type State = (usize, Terms);
    type Output = (usize, Terms);

    fn on_record(
        &self,
        bid: Option<(usize, Terms)>,
        keyed: &mut Keyed<Self::State, Self::Output>,
    ) -> Result<(), BoxError> {
        let Some((price, terms)) = bid else { return Ok(()) };
        match &mut keyed.state {
            Some((best, _)) => *best = price.max(*best),
            None => {
                keyed.set_timer(Timer::Event(Timestamp::from_millis(terms.expires as i64 + 1)));
                keyed.state = Some((price, terms));
            }
        }
        Ok(())
    }

    fn on_timer(
        &self,
        _: Timer,
        keyed: &mut Keyed<Self::State, Self::Output>,
    ) -> Result<(), BoxError> {
        keyed.state.take().into_iter().for_each(|sale| keyed.emit(sale));
        Ok(())
    }
}

/// Each seller's average price over their last ten sales.
pub(super) fn q6(events: &Stream<Event>, output: &str) {
    valid_prices(events)
        .process("open-auctions", Hammer)
        .with_key::<usize>()
        .key_by(|(_, (_, terms))| terms.seller)
        .map(|(auction, (price, terms))| (terms.expires, auction, price))
        .top("last-sales", 10, |&(expires, auction, _)| (expires, auction))
        .map_with(|seller: usize, sales| row! {
            seller: seller, average: sales.iter().map(|sale| sale.2).sum::<usize>() / sales.len(),
        })
        .latest_to(output, Json);
}

/// The highest bids of each ten seconds.
pub(super) fn q7(events: &Stream<Event>, output: &str) {
    bids(events)
        .key_by(|_| "all")
        .windowed(Windows::tumbling(TEN_SECONDS).emit_on_close())
        .top_with_ties("highest", 1, |bid| bid.price)
        .flat_map(|highest| highest)
        .map(|bid| row! {
            auction: bid.auction, bidder: bid.bidder, price: bid.price, date_time: bid.date_time,
            extra: bid.extra,
        })
        .to(output, Json);
}

/// Who has opened an auction in the same ten seconds as their account?
pub(super) fn q8(events: &Stream<Event>, output: &str) {
    let windows = Windows::tumbling(TEN_SECONDS).emit_on_close();
    let newcomers = people(events).map(|person| (person.id, person.name)).key_by(|&(id, _)| id);
    let sellers = auctions(events).map(|auction| auction.seller).key_by(|&seller| seller);
    newcomers
        .windowed(windows)
        .reduce("newcomers", |first, _| first)
        .join_windows("new-sellers", &sellers.windowed(windows).count("sellers"), |person, _| person)
        .map_with(|meta, (id, name)| row! {
            id: id, name: name, start_time: meta.window().map(|window| window.start().as_millis()),
        })
        .to(output, Json);
}

/// Each auction with its winning bid.
pub(super) fn q9(events: &Stream<Event>, output: &str) {
    let auctions = auctions(events).to_table("auctions");
    let offers = bids(events).map(|bid| (bid.bidder, bid.price, bid.date_time, bid.extra));
    let open = auctions.map(|auction| auction.date_time..=auction.expires);
    offers
        .sort_within("offers", Duration::ZERO)
        .join(&open, |offer, open| (offer, open))
        .filter_map(|(offer, open)| open.contains(&offer.2).then_some(offer))
        .top("best", 1, |&(_, price, time, _)| (price, Reverse(time)))
        .to_stream()
        .flat_map(|best| best)
        .join(&auctions, |(bidder, price, time, extra), it| {
            row! {
                id: it.id, item_name: it.item_name, description: it.description,
                initial_bid: it.initial_bid, reserve: it.reserve, date_time: it.date_time,
                expires: it.expires, seller: it.seller, category: it.category, extra: it.extra,
                bidder: bidder, price: price, bid_date_time: time, bid_extra: extra,
            }
        })
        .latest_to(output, Json);
}

/// How many bids did each bidder make in each session?
pub(super) fn q11(events: &Stream<Event>, output: &str) {
    bids(events)
        .map(|bid| bid.bidder)
        .key_by(|&bidder| bidder)
        .sessions(TEN_SECONDS)
        .emit_on_close()
        .count("sessions")
        .with_key::<usize>()
        .map_with(|meta, (bidder, bids)| {
            row! {
                bidder: bidder, bids: bids,
                start_time: meta.window().map(|window| window.start().as_millis()),
            }
        })
        .to(output, Json);
}

/// Each bid in one category, with its auction. That is from an hour before the bid to a second after.
pub(super) fn q20(events: &Stream<Event>, output: &str) {
    let window = JoinWindow::new(Duration::from_secs(3600), Duration::from_secs(1));
    let auctions = auctions(events).filter(|auction| auction.category == 10);
    bids(events)
        .join_within("bids", &auctions, window, |bid, it| row! {
            auction: bid.auction, bidder: bid.bidder, price: bid.price, channel: bid.channel,
            url: bid.url, bid_date_time: bid.date_time, bid_extra: bid.extra,
            item_name: it.item_name, description: it.description, initial_bid: it.initial_bid,
            reserve: it.reserve, date_time: it.date_time, expires: it.expires, seller: it.seller,
            category: it.category, extra: it.extra,
        })
        .to(output, Json);
}
