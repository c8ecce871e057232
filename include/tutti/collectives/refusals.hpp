#pragma once

#include <type_traits>

#include <tutti/comm/submit.hpp>

// A call that breaks a concept would be answered with pages of candidates. These deleted overloads catch
// it first, so that the compiler's first line gives the reason, as the value of `why`.
namespace tutti {
namespace detail {

enum class Because {
  nothing,
  the_argument_is_not_a_contiguous_buffer_with_data_and_size,
  the_mdspan_has_an_accessor_that_is_not_a_plain_pointer,
  the_output_buffer_is_const,
  the_buffers_have_different_element_types,
  the_element_type_has_no_dtype_so_it_can_be_moved_but_not_reduced,
  bool_has_no_dtype_so_it_can_be_moved_but_not_reduced,
  the_elements_are_pointers_or_not_trivially_copyable,
  the_buffer_is_in_host_memory_but_the_back_end_needs_device_memory,
  the_buffer_is_in_device_memory_but_the_back_end_needs_host_memory,
  a_temporary_buffer_would_be_destroyed_before_the_deferred_call_runs,
};

/// What a collective does with its buffers.
struct BufferUse {
  bool reduces;
  bool writes_lone_buffer;
};

inline constexpr BufferUse moving{false, false};
inline constexpr BufferUse moving_in_place{false, true};
inline constexpr BufferUse reducing{true, false};
inline constexpr BufferUse reducing_in_place{true, true};

template <class T>
concept Argument = !std::is_void_v<T>;

template <Target To, BufferUse use, Argument T>
consteval Because why_buffer_is_refused() {
  using enum Because;
  if constexpr (!Buffer<T>) {
    return Mdspan<T> ? the_mdspan_has_an_accessor_that_is_not_a_plain_pointer
                     : the_argument_is_not_a_contiguous_buffer_with_data_and_size;
  } else {
    if (!Transferable<ElementOf<T>>) return the_elements_are_pointers_or_not_trivially_copyable;
    if (use.reduces && std::same_as<ElementOf<T>, bool>)
      return bool_has_no_dtype_so_it_can_be_moved_but_not_reduced;
    if (use.reduces && !Reducible<ElementOf<T>>)
      return the_element_type_has_no_dtype_so_it_can_be_moved_but_not_reduced;
    if (!InMemoryOf<T, To>) {
      return memory_of<T>() == Memory::host
                 ? the_buffer_is_in_host_memory_but_the_back_end_needs_device_memory
                 : the_buffer_is_in_device_memory_but_the_back_end_needs_host_memory;
    }
    return OutlivesCallOn<T, To> ? nothing
                                 : a_temporary_buffer_would_be_destroyed_before_the_deferred_call_runs;
  }
}

/// What is wrong with a call's buffers.
template <Target To, BufferUse use, Argument First = int, Argument Second = int, Argument... Rest>
consteval Because why_call_is_refused() {
  using enum Because;
  if constexpr (constexpr Because why = why_buffer_is_refused<To, use, First>(); why != nothing) {
    return why;
  } else if constexpr (Mdspan<Second> && !Buffer<Second>) {
    return why_buffer_is_refused<To, use, Second>();
  } else if constexpr (Buffer<Second>) {
    if (!SameElement<First, Second>) return the_buffers_have_different_element_types;
    return Writable<Second> ? why_buffer_is_refused<To, use, Second>() : the_output_buffer_is_const;
  } else {
    return !use.writes_lone_buffer || Writable<First> ? nothing : the_output_buffer_is_const;
  }
}

}  // namespace detail

template <Target To, detail::Argument... Args,
          detail::Because why = detail::why_call_is_refused<To, detail::reducing_in_place, Args...>()>
  requires(why != detail::Because::nothing)
void all_reduce(To&&, Args&&...) = delete;

template <Target To, detail::Argument... Args,
          detail::Because why = detail::why_call_is_refused<To, detail::reducing_in_place, Args...>()>
  requires(why != detail::Because::nothing)
void reduce(To&&, Args&&...) = delete;

template <Target To, detail::Argument... Args,
          detail::Because why = detail::why_call_is_refused<To, detail::reducing, Args...>()>
  requires(why != detail::Because::nothing)
void reduce_scatter(To&&, Args&&...) = delete;

template <Target To, detail::Argument... Args,
          detail::Because why = detail::why_call_is_refused<To, detail::moving_in_place, Args...>()>
  requires(why != detail::Because::nothing)
void broadcast(To&&, Args&&...) = delete;

template <Target To, detail::Argument... Args,
          detail::Because why = detail::why_call_is_refused<To, detail::moving, Args...>()>
  requires(why != detail::Because::nothing)
void all_gather(To&&, Args&&...) = delete;

template <Target To, detail::Argument... Args,
          detail::Because why = detail::why_call_is_refused<To, detail::moving, Args...>()>
  requires(why != detail::Because::nothing)
void gather(To&&, Args&&...) = delete;

template <Target To, detail::Argument... Args,
          detail::Because why = detail::why_call_is_refused<To, detail::moving, Args...>()>
  requires(why != detail::Because::nothing)
void scatter(To&&, Args&&...) = delete;

template <Target To, detail::Argument... Args,
          detail::Because why = detail::why_call_is_refused<To, detail::moving, Args...>()>
  requires(why != detail::Because::nothing)
void all_to_all(To&&, Args&&...) = delete;

template <Target To, detail::Argument... Args,
          detail::Because why = detail::why_call_is_refused<To, detail::moving, Args...>()>
  requires(why != detail::Because::nothing)
void send(To&&, Args&&...) = delete;

template <Target To, detail::Argument... Args,
          detail::Because why = detail::why_call_is_refused<To, detail::moving_in_place, Args...>()>
  requires(why != detail::Because::nothing)
void recv(To&&, Args&&...) = delete;

}  // namespace tutti
